import groovy.transform.Memoized
import groovy.util.logging.Slf4j
import java.lang.reflect.Field
import java.util.concurrent.ConcurrentHashMap
import java.util.concurrent.ThreadPoolExecutor
import nextflow.executor.local.LocalExecutor
import nextflow.executor.local.LocalTaskHandler
import nextflow.processor.LocalPollingMonitor
import nextflow.processor.TaskPollingMonitor
import nextflow.processor.TaskRun
import org.codehaus.groovy.control.CompilationFailedException

/**
 * A local task. While it waits for a GPU its `time` does not run, and it lends its CPUs, memory and
 * slot to other tasks. The shim reports the wait through files, which launch/lending.py describes.
 * A task that `--memory auto` has packed gets a spare attempt if it fails.
 */
@Slf4j(category = 'nextflow.gpuwrap')
class GpuwrapTaskHandler extends LocalTaskHandler {
    // A launch that finds a free card waits for less than this, and so lends nothing.
    static final long LEND_AFTER_MILLIS = 1000

    /** The tasks that have lent their CPUs and slot. */
    static final Set<GpuwrapTaskHandler> waiters = ConcurrentHashMap.newKeySet()
    /** The tasks that are waiting to get back the memory that they lent. */
    static final Set<GpuwrapTaskHandler> awaitingMemory = ConcurrentHashMap.newKeySet()
    static Field cpus, memory, slots, lock, slotFreed

    final Map request
    private final TaskPollingMonitor monitor
    private final File waits
    private long lastCheck = System.currentTimeMillis()
    private long waited
    private boolean hasLentMemory

    /** Looks up Nextflow's private fields, and throws if this release lacks one. */
    static void findFields() {
        cpus = LocalPollingMonitor.getDeclaredField('availCpus')
        memory = LocalPollingMonitor.getDeclaredField('availMemory')
        slots = TaskPollingMonitor.getDeclaredField('capacity')
        lock = TaskPollingMonitor.getDeclaredField('pendingLock')
        slotFreed = TaskPollingMonitor.getDeclaredField('slotAvail')
        [cpus, memory, slots, lock, slotFreed]*.setAccessible(true)
    }

    GpuwrapTaskHandler(TaskRun task, LocalExecutor executor, Map info) {
        super(task, executor)
        request = info.findAll { it.key != 'name' }
        monitor = executor.taskMonitor
        waits = task.workDir.resolve('.command.gpuwrap.waits').toFile()
    }

    /** While a task waits, others with the same request stay in Nextflow's queue, at no cost. */
    @Override
    boolean canForkProcess() {
        super.canForkProcess() && !waiters.any { it.request == request }
    }

    @Override
    void submit() {
        waits.mkdir()
        super.submit()
    }

    @Override
    boolean checkIfCompleted() {
        def names = waits.list() ?: []
        def waiting = names.any { it ==~ /\.\d+/ && new File("/proc/${it.substring(1)}").exists() }
        def now = System.currentTimeMillis()
        if (waiting && isRunning()) {
            def pause = now - Math.max(lastCheck, startTimeMillis)
            startTimeMillis += pause
            waited += pause
        }
        lastCheck = now

        def lends = waiting && waited > LEND_AFTER_MILLIS
        lendCpus(lends)
        // Lend memory only once, or the task might never have cards and memory at the same time.
        lendMemory(lends && !('.granted' in names))
        if (this in awaitingMemory && hasMemory()) {
            awaitingMemory.remove(this)
            new File(waits, '.lent').delete()
        }
        if (!super.checkIfCompleted()) {
            return false
        }
        lendCpus(false)
        lendMemory(false)
        awaitingMemory.remove(this)
        boolean hasFailed = task.error || task.exitStatus != 0
        if (hasFailed && new File(waits, '.packed').exists() && !task.config.containsKey('hadSpareAttempt')) {
            giveSpareAttempt()
        }
        waits.deleteDir()
        return true
    }

    /** Nextflow then submits a copy of the task, with this config. gpuwrap gives that a whole card. */
    private void giveSpareAttempt() {
        def cause = task.error?.message ?: "exit status $task.exitStatus"
        log.warn("gpuwrap: $task.name failed while it shared a GPU ($cause), and packing may be the cause.")
        task.config.put('hadSpareAttempt', true)
        // Nextflow counts the failure all the same, and -resume relies on that count.
        task.config.put('maxRetries', ((task.config.get('maxRetries') ?: 1) as int) + 1)
        task.error = retryableError().newInstance()
    }

    @Memoized
    static Class retryableError() {
        try {
            return GpuwrapTaskHandler.classLoader.loadClass('GpuwrapPackedFailure')
        } catch (CompilationFailedException ignored) {  // Before that interface, there was only this class.
            return Class.forName('nextflow.exception.NodeTerminationException')
        }
    }

    /** Taking CPUs back can leave a count below zero. Then no task starts until others end. */
    private void lendCpus(boolean lends) {
        if (!(lends ? waiters.add(this) : waiters.remove(this))) {
            return
        }
        def sign = lends ? 1 : -1
        cpus.setInt(monitor, cpus.getInt(monitor) + sign * task.config.getCpus())
        if (monitor.capacity > 0) {  // Otherwise there is no limit.
            slots.setInt(monitor, monitor.capacity + sign)
        }
        // Each task also blocks a thread, of which there is one a core unless they are virtual.
        def threads = monitor.session.getExecService()
        if (threads instanceof ThreadPoolExecutor) {
            threads.maximumPoolSize = Integer.MAX_VALUE  // The core size may not exceed it.
            threads.corePoolSize += sign
        }
        wakeMonitor()
    }

    /** Too few CPUs only slow a task. Too little memory would kill it, so it waits for memory. */
    private void lendMemory(boolean lends) {
        if (lends && !hasLentMemory && !(this in awaitingMemory)) {
            // In this order, either the shim sees .lent or this handler sees .granted.
            def lent = new File(waits, '.lent')
            lent.text = new File('/proc/self').canonicalFile.name
            if (new File(waits, '.granted').exists()) {
                lent.delete()
                return
            }
            hasLentMemory = true
            memory.setLong(monitor, memory.getLong(monitor) + bytes())
            wakeMonitor()
        } else if (!lends && hasLentMemory) {
            hasLentMemory = false
            awaitingMemory.add(this)
            memory.setLong(monitor, memory.getLong(monitor) - bytes())
        }
    }

    private boolean hasMemory() {
        memory.get(monitor) + (awaitingMemory - this).sum(0L) { it.bytes() } >= 0
    }

    long bytes() {
        task.config.getMemory()?.toBytes() ?: 1L
    }

    private void wakeMonitor() {
        lock.get(monitor).lock()
        try {
            slotFreed.get(monitor).signal()
        } finally {
            lock.get(monitor).unlock()
        }
    }
}
