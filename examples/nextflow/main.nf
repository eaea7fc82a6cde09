// Nothing here knows of gpuwrap. Each task prints the GPUs that it was given.

process PREPARE {
    input:
    val sample

    output:
    stdout

    script:
    """
    echo "prepare ${sample}: GPUs [\${GPUWRAP_GRANTED:-}]"
    """
}

process TRAIN {
    accelerator 1

    input:
    val fold

    output:
    stdout

    script:
    """
    sleep 1
    echo "train ${fold}: GPUs [\${GPUWRAP_GRANTED:-}]"
    """
}

process ALIGN {
    accelerator 2

    input:
    val sample

    output:
    stdout

    script:
    """
    sleep 1
    echo "align ${sample}: GPUs [\${GPUWRAP_GRANTED:-}]"
    """
}

workflow {
    PREPARE(channel.of('a', 'b')).view()
    TRAIN(channel.of(1, 2, 3)).view()
    ALIGN(channel.of('a')).view()
}
