/** Has the pipeline's helper print its table before Nextflow exits. See hook_files.py. */
class GpuwrapTable {
    static final long MOST_MILLIS = 15_000

    /** Beside lasting shims there is no helper, and so no file to rename. */
    static void askAtExit(File runFolder) {
        Runtime.runtime.addShutdownHook(new Thread({
            def asked = new File(runFolder, 'table.asked')
            def deadline = System.currentTimeMillis() + MOST_MILLIS
            new File(runFolder, 'table.due').renameTo(asked)
            while (asked.exists() && System.currentTimeMillis() < deadline) {
                Thread.sleep(20)
            }
        }))
    }
}
