version 1.1

# Each task reports the GPU that it was given.
#
#   miniwdl run --cfg examples/miniwdl/miniwdl.cfg examples/miniwdl/train.wdl

workflow folds {
    scatter (fold in [1, 2, 3]) {
        call train { input: fold }
    }

    output {
        Array[String] lines = train.line
    }
}

task train {
    input {
        Int fold
    }

    command <<<
        sleep 1
        echo "train ~{fold}: GPUs [${GPUWRAP_GRANTED:-}]"
    >>>

    runtime {
        container: "ubuntu:24.04"
        gpu: true
    }

    output {
        String line = read_string(stdout())
    }
}
