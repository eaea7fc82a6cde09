// Run by gpuwrap.config, before Nextflow has made any executor. It replaces the local and the grid
// executors with subclasses that hook each task. The executors are no public API, so a Nextflow
// in which they differ is stopped here.

def folder = new File(getClass().protectionDomain.codeSource.location.toURI()).parentFile
try {
    def executors = nextflow.executor.ExecutorFactory.BUILT_IN_EXECUTORS
    // Nextflow may read its config more than once.
    if (!executors.local.name.startsWith('Gpuwrap')) {
        install(folder, executors)
    }
} catch (Exception | LinkageError | AssertionError error) {
    // Nextflow itself may say only that it cannot parse the config.
    System.err.println(
        'gpuwrap: its hook does not work with this Nextflow, so GPU tasks would hold no lease\n' +
            '  ' + error.toString().readLines().take(2).join(' ') + '\n' +
            'It is known to work with 22.10 to 25.04. Choose one of those with NXF_VER.'
    )
    throw error
}
askForTableAtExit(folder.parentFile)
return '/dev/null'  // For includeConfig.

/** As hook_files.py does. Beside lasting shims there is no helper, and so no file to rename. */
static void askForTableAtExit(File runFolder) {
    Runtime.runtime.addShutdownHook(new Thread({
        def asked = new File(runFolder, 'table.asked')
        def deadline = System.currentTimeMillis() + 15_000
        new File(runFolder, 'table.due').renameTo(asked)
        while (asked.exists() && System.currentTimeMillis() < deadline) {
            Thread.sleep(20)
        }
    }))
}

def install(File folder, Map executors) {
    def loader = new GroovyClassLoader(getClass().classLoader)
    loader.addClasspath(folder.path)
    def grid = nextflow.executor.AbstractGridExecutor
    def grids = executors.values().findAll { grid.isAssignableFrom(it) }.unique()
    loader.parseClass(grids.collect { """
        class Gpuwrap${it.simpleName} extends ${it.name} {
            @Override
            nextflow.executor.GridTaskHandler createTaskHandler(nextflow.processor.TaskRun task) {
                GpuwrapTasks.hook(task)
                super.createTaskHandler(task)
            }
        }
    """ }.join(''))
    loader.loadClass('GpuwrapTasks').load(folder)
    loader.loadClass('GpuwrapTaskHandler').findFields()

    for (entry in executors) {
        if (entry.key == 'local' || entry.value in grids) {
            entry.value = loader.loadClass('Gpuwrap' + entry.value.simpleName)
        }
    }
    assert new nextflow.executor.ExecutorFactory().getExecutorClass('local') == executors.local
}
