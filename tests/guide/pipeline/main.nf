// Labels, tags and parameters as nf-core's pipelines have them. params.load is the GPU's work.

process FASTQC {
    tag "$meta.sample"
    label 'process_low'

    input:
    val meta

    output:
    val meta

    script:
    'test -z "$GPUWRAP_GRANTED"'
}

process ALIGN {
    tag "$meta.sample"
    label 'process_gpu'
    publishDir params.outdir, mode: 'copy'

    input:
    val meta

    output:
    path '*.bam'

    script:
    "${params.load} >${meta.sample}.bam"
}

workflow NFCORE_SAREK {
    ALIGN(FASTQC(channel.fromPath(params.input).splitCsv(header: true)))
}

workflow {
    NFCORE_SAREK()
}
