"""Extensions that use CUTLASS, the driver API, cuDNN and NCCL."""
