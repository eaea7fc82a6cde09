import nextflow.executor.local.LocalExecutor
import nextflow.processor.LocalPollingMonitor
import nextflow.processor.TaskHandler
import nextflow.processor.TaskMonitor
import nextflow.processor.TaskRun

class GpuwrapLocalExecutor extends LocalExecutor {
    /**
     * From 26.05, Nextflow runs one `accelerator` task for each card in CUDA_VISIBLE_DEVICES, so no
     * two could share a card. A tracker that is made from no variables sets no such limit.
     */
    @Override
    protected TaskMonitor createTaskMonitor() {
        def monitor = super.createTaskMonitor()
        def tracker = LocalPollingMonitor.declaredFields.find { it.name == 'acceleratorTracker' }
        if (tracker?.type?.methods?.any { it.name == 'create' && it.parameterTypes.toList() == [Map] }) {
            tracker.setAccessible(true)
            tracker.set(monitor, tracker.type.getMethod('create', Map).invoke(null, [[:]] as Object[]))
        }
        return monitor
    }

    @Override
    TaskHandler createTaskHandler(TaskRun task) {
        def info = GpuwrapTasks.hook(task)
        info ? new GpuwrapTaskHandler(task, this, info) : super.createTaskHandler(task)
    }
}
