// A stand-in for `nextflow run`, with as much of its language as the tests' pipelines use.
// It evaluates real config files and their closures, and starts each task as the local executor does.

import java.nio.file.Paths
import java.util.concurrent.LinkedBlockingQueue

/** The `task` of a closure. A directive may itself be a closure, evaluated when it is read. */
class TaskView {
    private Map directives
    private Map inputs

    TaskView(Map directives, Map inputs) {
        this.directives = directives
        this.inputs = inputs
    }

    boolean containsKey(String name) { this.@directives.containsKey(name) }

    def getProperty(String name) {
        def value = resolve(this.@directives[name])
        if (name == 'ext') return (value ?: [:]).collectEntries { key, each -> [key, resolve(each)] }
        if (name != 'accelerator' || value == null) return value
        if (value instanceof Number) return [request: value, type: null]
        return [request: value.request != null ? value.request : value.limit, type: value.type]
    }

    def resolve(value) {
        if (!(value instanceof Closure)) return value
        def copy = value.clone()
        copy.delegate = this.@inputs + [task: this]
        copy.resolveStrategy = Closure.DELEGATE_FIRST
        return copy.call()
    }
}

/** What the body of a process is evaluated against. Its value is the script. */
class Body {
    Map found = [:]
    Map known
    def input

    def methodMissing(String name, arguments) {
        if (name == 'label') found.label = (found.label ?: []) + arguments[0]
        else if (name == 'accelerator' && arguments.size() == 2) found[name] = arguments[0] + [limit: arguments[1]]
        else if (name != 'val') found[name] = arguments[0]
    }

    def propertyMissing(String name) { known.containsKey(name) ? known[name] : input }
}

class Wrapper {
    static String escape(path) { path.toString().replaceAll(/['" ()\\!&|<>`:;]/) { '\\' + it } }

    static String launch(TaskView task, Map config, String runtime) {
        def folder = escape(task.workDir)
        def command = config.trace?.enabled ? "/bin/bash $folder/.command.run nxf_trace" : "/bin/bash -ue $folder/.command.sh"
        if (!runtime) return command
        def scope = config[runtime]
        def options = "${scope.runOptions ?: ''} ${task.containerOptions ?: ''}"
        if (config.env) command = 'eval $(nxf_container_env); ' + command
        if (runtime in ['docker', 'podman']) {
            def mounts = "-v $folder:$folder" + (task.scratch ? ' -v "$NXF_TASK_WORKDIR":"$NXF_TASK_WORKDIR"' : '')
            def passed = ['NXF_TASK_WORKDIR', *(scope.envWhitelist ?: '').tokenize(',')].collect { "-e \"$it\"" }.join(' ')
            if (config.env) command = "/bin/bash -c \"$command\""
            return "${scope.sudo ? 'sudo ' : ''}$runtime run -i --cpu-shares 1024 $passed $mounts -w \"\$NXF_TASK_WORKDIR\" " +
                "$options --name \$NXF_BOXID ${task.container} $command"
        }
        def mounts = "-B $folder" + (task.scratch ? ' -B "$NXF_TASK_WORKDIR"' : '')
        return "set +u; env - PATH=\"\$PATH\" ${runtime.toUpperCase()}ENV_NXF_TASK_WORKDIR=\"\$NXF_TASK_WORKDIR\" " +
            "$runtime ${scope.engineOptions ?: ''} exec --no-home --pid $mounts $options ${task.container} " +
            "/bin/bash -c \"cd \\\"\$NXF_TASK_WORKDIR\\\"; $command\""
    }

    static String text(TaskView task, Map config) {
        def runtime = task.container ? ['docker', 'podman', 'apptainer', 'singularity'].find { config[it]?.enabled } : null
        def named = runtime in ['docker', 'podman']
        def exports = (config.env ?: [:]).collect { name, value -> "export $name=\"$value\"" }.join('\n')
        def folder = escape(task.workDir)
        return """\
#!/bin/bash
${task.executor in ['grid', 'slurm'] ? "NXF_CHDIR=$folder" : ''}
set -eu
NXF_ENTRY=\${1:-nxf_main}

nxf_container_env() {
cat << END
${exports.replace('$', '\\$')}
END
}

nxf_trace() { /bin/bash -ue $folder/.command.sh; }

signal_tree() {
    local children=\$(cat /proc/\$1/task/*/children)
    kill \$1
    for child in \$children; do signal_tree \$child; done
}

on_term() {
    set +e
    ${named ? "$runtime stop \$NXF_BOXID" : 'signal_tree $pid 2>/dev/null'}
}

on_exit() {
    local status=\${outcome:-\$?}
    printf \$status > $folder/.exitcode
    ${named ? "$runtime rm \$NXF_BOXID &>/dev/null || true" : ''}
    exit \$status
}

nxf_launch() {
    ${launch(task, config, runtime)}
}

nxf_main() {
    trap on_exit EXIT
    trap on_term TERM INT USR2
    trap '' USR1
    cd "\${NXF_CHDIR:-.}"
    ${runtime ? "export NXF_BOXID=nxf-${UUID.randomUUID().toString().replace('-', '').take(24)}" : ''}
    touch $folder/.command.begin
    set +u
    ${task.beforeScript ?: ''}
    set -u
    ${runtime ? '' : exports}
    ${task.scratch ? "cd \"\$(mktemp -d -p ${escape(task.scratch)})\"" : ''}
    export NXF_TASK_WORKDIR="\$PWD"
    set +e
    (set -o pipefail; (nxf_launch | tee .command.out) 3>&1 1>&2 2>&3 | tee .command.err) 3>&1 1>&2 2>&3 &
    pid=\$!
    wait \$pid
    outcome=\$?
    ${task.scratch ? "cp .command.out .command.err $folder" : ''}
}

\$NXF_ENTRY
"""
    }
}

class Session {
    Map config
    List<Thread> threads = []
    List<Process> shells = [].asSynchronized()
    boolean failed
    // Like Nextflow since 26.05, it deals out the entries of this variable if told to throttle.
    def cards = new LinkedBlockingQueue(System.getenv('CUDA_VISIBLE_DEVICES')?.tokenize(',') ?: [])

    /** Weakest first: the process scope, the process itself, withLabel, withName. */
    Map directives(String name, Map own) {
        Map scope = config.process ?: [:]
        def selected = { String kind, List names ->
            scope.findAll { key, _ -> key.startsWith(kind) && names.any { it ==~ key - kind } }*.value
        }
        def layers = [scope, own, *selected('withLabel:', own.label ?: []), *selected('withName:', [name])]
        return layers.inject([:]) { all, layer -> all + layer + [ext: (all.ext ?: [:]) + (layer.ext ?: [:])] }
    }

    def call(String process, Closure definition, List inputs) {
        def views = []
        inputs.eachWithIndex { input, index ->
            def body = new Body(input: input, known: [:])
            def copy = definition.rehydrate(body, body, body)
            String script = copy.call().stripIndent()
            def all = directives(process, body.found)
            if (all.array) new TaskView(all.subMap(['accelerator', 'resourceLabels']), [:]).resourceLabels
            def folder = Paths.get('work', "$process-${index + 1}").toAbsolutePath()
            def name = "$process (${all.tag ?: index + 1})"
            def task = new TaskView(all + [name: name, process: process, workDir: folder], [:])
            threads << new Thread({
                try {
                    def output = execute(task, script)
                    if (views) println output.trim()
                } catch (error) {
                    failed = true
                    System.err.println("ERROR ~ $name: $error")
                }
            })
        }
        return new Expando(view: { -> views << true })
    }

    String execute(TaskView task, String script) {
        File folder = task.workDir.toFile()
        folder.mkdirs()
        def mine = []
        if (config.executor?.throttle) synchronized (this) { task.accelerator?.request?.times { mine << cards.take() } }
        if (!config.executor?.predatesLabels) task.resourceLabels as Map
        new File(folder, '.command.sh').setText(script, 'UTF-8')
        new File(folder, '.command.run').setText(Wrapper.text(task, config), 'UTF-8')

        def builder = new ProcessBuilder('/bin/bash', '-ue', '.command.run').directory(folder)
        if (task.executor == 'grid') {
            // A scheduler runs a copy of the script, from another folder.
            def copy = new File(folder.parentFile, "job-of-$folder.name")
            copy.bytes = new File(folder, '.command.run').bytes
            builder.command('/bin/bash', copy.path).directory(new File('/'))
        }
        if (task.executor == 'slurm') {
            builder.command(['sbatch', '--wait', *task.clusterOptions.tokenize(), '.command.run']*.toString())
        }
        if (task.clusterOptions == '--export=NONE') builder.environment().keySet().removeAll { it == 'BASH_ENV' }
        if (mine) builder.environment().CUDA_VISIBLE_DEVICES = mine.join(',')
        def log = new File(folder, '.command.log')
        def shell = builder.redirectErrorStream(true).redirectOutput(log).start()
        shells << shell
        def status = shell.waitFor()
        cards.addAll(mine)
        if (status) throw new Exception("exit status $status\n$log.text")
        return new File(folder, '.command.out').getText('UTF-8')
    }
}

Map readConfig(List<File> files, List<String> profiles) {
    def merged = new ConfigObject()
    for (file in files) {
        def text = file.getText('UTF-8').replaceAll(/(with(?:Name|Label)):\s*'?(.+?)'?\s*\{/) { _, kind, pattern -> "'$kind:$pattern' {" }
        def parsed = new ConfigSlurper().parse(text)
        def declared = parsed.remove('profiles') ?: [:]
        [parsed, *profiles.findResults { declared.get(it) }].each { merged.merge(it) }
    }
    def plain
    plain = { value -> value instanceof ConfigObject ? value.collectEntries { key, each -> [key, plain(each)] } : value }
    return plain(merged)
}

def words = args.toList()
def values = { String option -> words.findIndexValues { it == option }.collectMany { words[it + 1 as int].tokenize(',') } }
def script = new File(words[words.indexOf('run') + 1])
if (script.directory) script = new File(script, 'main.nf')
def usual = [new File(script.absoluteFile.parentFile, 'nextflow.config')].findAll { it.exists() }
def files = values('-C').collect { new File(it) } ?: usual + values('-c').collect { new File(it) }
def session = new Session(config: readConfig(files, values('-profile')))

def language = new Binding(channel: new Expando(of: { Object[] items -> items.toList() }), workflow: { it() })
language.process = { String name, Closure body -> language[name] = { inputs -> session.call(name, body, inputs) } }
new GroovyShell(language).evaluate(script.getText('UTF-8').replaceAll(/(?m)^process (\w+) \{/, 'process("$1") {'))

// A task is cancelled by one SIGTERM, to its shell alone.
addShutdownHook { session.shells*.destroy() }
session.threads*.start()
session.threads*.join()
System.exit(session.failed ? 1 : 0)
