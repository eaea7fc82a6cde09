import groovy.transform.Memoized
import groovy.util.logging.Slf4j
import java.nio.file.FileSystems
import java.util.regex.Pattern
import nextflow.Session
import nextflow.executor.AbstractGridExecutor
import nextflow.processor.TaskConfig
import nextflow.processor.TaskContext
import nextflow.processor.TaskProcessor
import nextflow.processor.TaskRun
import nextflow.script.ScriptType
import nextflow.util.MemoryUnit

/** Describes each task in .command.gpuwrap, for request.py, and sends its launch through a shim. */
@Slf4j(category = 'nextflow.gpuwrap')
class GpuwrapTasks {
    static final SERVED = ['apptainer', 'docker', 'podman', 'singularity']
    static final GPU_LABEL = ~/(?i)^(?!.*(?<![a-z])(no|non|not|without)[_-]?gpu).*gpu/
    // In clusterOptions: any mention of a GPU, a request for certain, and a request for none.
    // cluster_options.py reads the request itself.
    static final NAMES_GPU = ~/(?i)gpus?\b|(^|\s)-G/
    static final ASKS_FOR_GPU = ~/--gres[= ]\S*\bgpu\b|--gpus\b|(^|\s)-(G ?\d|gpu\b)|(?i)(?<!per-)gpus?(_card|_physical|_excl_p)? ?= ?\d/
    static final ASKS_FOR_NONE = ~/(?i)(gpu[\w:-]*|-G|num)[=: ]+0(?![.\d])|-G0/
    // What precedes a program's name in a script: anywhere outside comments, or as a command.
    static final ANYWHERE = /(?m)^[^#\n]*(?<![\w.-])/
    static final COMMAND = /(?m)(^|[;&|(]|\b(do|exec|then) )[ \t"']*(\w+=\S* +)*(\S*\/)?/

    static final YEAR_MILLIS = 366 * 86_400_000L  // The most that --time takes.

    static File home
    static Map<String, byte[]> files
    static Pattern gpuOption
    private static boolean explained

    static void load(File folder) {
        home = folder
        files = folder.listFiles().findAll { !it.name.endsWith('.groovy') }
            .collectEntries { [it.name, it.bytes] }
        gpuOption = ~new File(folder, 'gpu-option.regex').text
    }

    /** Returns the task's info, or null if it runs no script in a local work folder of its own. */
    static Map hook(TaskRun task) {
        def isArray = task.hasProperty('children')
        def onDisk = task.workDir.fileSystem == FileSystems.default
        if (task.type != ScriptType.SCRIPTLET || isArray || !onDisk) {
            return null
        }
        def info = infoOf(task)
        def lines = info.collect { key, value ->
            "$key=${value == null ? '' : value.toString().replaceAll(/\s/, ' ')}\n"
        }
        task.workDir.resolve('.command.gpuwrap').toFile().setText(lines.join(''), 'UTF-8')

        // Add hook.bash to beforeScript. The task has its hash by now, so -resume is not affected.
        // A retry copies this config, so keep the pipeline's own directive to be evaluated again.
        def config = task.config
        if (!config.containsKey('ownBeforeScript')) {
            config.put('ownBeforeScript', config.getRawValue('beforeScript'))
        }
        def copy = copyTo(task.workDir.parent.parent.toFile())
        def kind = info.script_starts ? 'launcher' : 'host'
        if (info.runtime) {
            kind = info.runtime in SERVED ? 'container' : 'other'
        }
        def words = ["$copy/hook.bash", kind, "$task.workDir/.command.sh", home.path]
        def line = 'source ' + words.collect { "'" + it.replace("'", "'\\''") + "'" }.join(' ')
        config.put('beforeScript', line + '\n' + (config.get('ownBeforeScript') ?: ''))

        def asks = info.accelerator != null || info.gpu_memory || asksForGpu(info.cluster_options)
        if (!asks && info.use_gpu == null && !info.gpu_label) {
            explain(info, gpuProcesses(task.processor.session))
        }
        return info
    }

    static Map infoOf(TaskRun task) {
        def config = task.config
        def container = task.isContainerEnabled() ? task.containerConfig : null
        def sudo = container?.engine == 'docker' && container.sudo?.toString() == 'true'
        def onGrid = task.processor.executor instanceof AbstractGridExecutor
        def clusterOptions = clusterOptionsOf(config)
        if (clusterOptions == null && config.accelerator == null) {
            warnOfClusterOptions(task.processor.name)
        }
        // A scheduler may give cards for options that are no request to gpuwrap, such as a queue.
        boolean mayAsk = clusterOptions == null || (onGrid && clusterOptions =~ NAMES_GPU)
        return [
            name: task.name,
            process: task.processor.name,
            accelerator: countOf(config.get('accelerator')),
            type: config.accelerator?.type,
            time: config.getTime()?.with { it.toMillis() <= YEAR_MILLIS ? "${it.toMillis() / 1000}" : null },
            has_directive: config.containsKey('accelerator'),
            gpu_label: hasGpuLabel(task.processor),
            use_gpu: config.ext?.use_gpu,
            gpu_memory: sizeOf(config.ext?.gpu_memory),
            container_options: config.containerOptions,
            cluster_options: clusterOptions,
            on_grid: onGrid,
            had_spare_attempt: config.containsKey('hadSpareAttempt'),
            run_options: container?.engine in SERVED ? container.runOptions : null,
            runtime: sudo ? 'sudo' : container?.engine,
            script_starts: starts(task.script.toString(), ANYWHERE),
            marked: gpuProcesses(task.processor.session) && !mayAsk,
        ]
    }

    /** The count in an `accelerator` directive. Nextflow's own reading turns 0.25 into 0. */
    static countOf(accelerator) {
        if (!(accelerator instanceof Map)) {
            return accelerator
        }
        def given = [accelerator.request, accelerator.limit].findAll { it != null }
        given ? given.find { !isZero(it) } ?: 0 : 1
    }

    /** A size as --memory takes it, or null for none. A MemoryUnit's own text is rounded. */
    static String sizeOf(size) {
        if (size instanceof MemoryUnit) {
            return size.toBytes() ? "${Math.ceil(size.toBytes() / 1048576d) as long}M" : null
        }
        size ? size.toString() : null
    }

    static boolean isZero(count) {
        count.toString() ==~ /0+(\.0*)?/
    }

    /** Null if they fail. The local executor never evaluates them, so they may not work there. */
    static String clusterOptionsOf(TaskConfig config) {
        try {
            def options = config.get('clusterOptions') ?: ''
            return options instanceof Collection ? options.join(' ') : options.toString()
        } catch (Exception | AssertionError ignored) {
            return null
        }
    }

    static boolean asksForGpu(String clusterOptions) {
        clusterOptions && clusterOptions =~ ASKS_FOR_GPU && !(clusterOptions =~ ASKS_FOR_NONE)
    }

    @Memoized
    static boolean warnOfClusterOptions(String process) {
        log.warn(
            "gpuwrap: the clusterOptions of $process fail here, so it may take a GPU that it does not need. " +
                'To say what it needs, set accelerator for it: 0 for no GPU.'
        )
        return true
    }

    /** The processes that are marked as using a GPU. If there are any, the others get none. */
    @Memoized
    static List<String> gpuProcesses(Session session) {
        session.dag.vertices*.process.findAll { it && isMarked(it) }*.name
    }

    static boolean isMarked(TaskProcessor process) {
        def config = process.config.createTaskConfig()
        def count = countOf(config.getRawValue('accelerator'))
        if (
            (count != null && !isZero(count)) ||
            !(config.ext.getTarget().use_gpu?.toString() in [null, 'false']) ||
            config.ext.getTarget().gpu_memory ||
            hasGpuLabel(process) ||
            starts(process.taskBody.source ?: '', COMMAND)
        ) {
            return true
        }
        try {
            config.setContext(new TaskContext(process))
            return asksForGpu(clusterOptionsOf(config)) || (config.getContainerOptions() ?: '') =~ gpuOption
        } catch (Exception ignored) {  // The options depend on a task's inputs.
            return false
        }
    }

    /** The program with which a script itself asks for GPUs, if it does. */
    static String starts(String script, String place) {
        if (script =~ (place + /gpuwrap(-exec)?["']?\s/)) {
            return 'gpuwrap'
        }
        boolean asks = script =~ gpuOption
        return SERVED.find { asks && script =~ (place + it + /( +-\S+)* +(run|exec)\b/) }
    }

    static boolean hasGpuLabel(TaskProcessor process) {
        process.config.getLabels().any { it =~ GPU_LABEL }
    }

    /** Copies the shims to the work folder. A compute node may not see the launch folder. */
    @Memoized
    static synchronized File copyTo(File work) {
        def copy = new File(work, "gpuwrap/${UUID.randomUUID()}")
        copy.mkdirs()
        files.each { name, bytes ->
            new File(copy, name).bytes = bytes
            new File(copy, name).setExecutable(true, false)
        }
        return copy
    }

    /** Says once in a run whether tasks that are not marked get a GPU. */
    static synchronized void explain(Map info, List<String> marked) {
        boolean hasFlag = (info.run_options ?: '') =~ gpuOption
        if (explained || (info.container_options ?: '') =~ gpuOption) {
            return
        } else if (!marked && (hasFlag || !info.runtime)) {
            log.warn(
                'gpuwrap: no process says that it needs a GPU, so every task takes one. To avoid that, ' +
                    "mark the GPU processes in a config: process { withName: 'NAME' { accelerator = 1 } }"
            )
            explained = true
        } else if (info.marked && hasFlag) {
            log.info(
                "gpuwrap: GPUs go only to processes that are marked as using one, such as ${marked[0]}. " +
                    "To give one to $info.process too, set accelerator = 1 for it."
            )
            explained = true
        }
    }
}
