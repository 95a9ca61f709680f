"""Teaching a promoted model new instruments, without the frames that it was trained on."""
