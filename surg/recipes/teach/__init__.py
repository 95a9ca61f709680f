"""The pipeline that teaches a promoted model new instruments, without its training frames."""
