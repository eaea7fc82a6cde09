/** Nextflow runs a task again after an error of this kind, whatever its errorStrategy is. */
class GpuwrapPackedFailure extends RuntimeException implements nextflow.exception.ProcessRetryableException {
}
