package freshrank.client;

/** The protocol's element types. */
public enum DataType {
  BOOL(1), INT8(1), INT16(2), INT32(4), INT64(8), UINT8(1), UINT16(2), UINT32(4), UINT64(8),
  FP16(2), FP32(4), FP64(8), BYTES(0);

  /** The size of one element, or 0 where it varies. */
  final int bytes;

  DataType(int bytes) {
    this.bytes = bytes;
  }

  boolean isSigned() {
    return this == INT8 || this == INT16 || this == INT32 || this == INT64;
  }

  boolean isInteger() {
    return isSigned() || this == UINT8 || this == UINT16 || this == UINT32 || this == UINT64;
  }
}
