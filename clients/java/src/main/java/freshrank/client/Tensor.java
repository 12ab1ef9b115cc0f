package freshrank.client;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.google.protobuf.ByteString;
import com.google.protobuf.UnsafeByteOperations;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.Arrays;
import java.util.function.Consumer;

/**
 * An immutable array of any number of dimensions. Values are copied in and out, in row-major order.
 *
 * <p>The factories make one dimension unless they are given a shape, and throw {@link IllegalArgumentException} if
 * it does not fit the values. A reader of another type than the tensor's throws {@link IllegalStateException}.
 */
public final class Tensor {
  private final DataType dataType;
  private final long[] shape;
  private final int count;
  private final ByteString data; // as on the wire

  private Tensor(DataType dataType, long[] shape, int count, ByteString data) {
    this.dataType = dataType;
    this.shape = shape;
    this.count = count;
    this.data = data;
  }

  public static Tensor of(long[] values, long... shape) {
    return fixed(DataType.INT64, values.length, shape, buffer -> buffer.asLongBuffer().put(values));
  }

  public static Tensor of(int[] values, long... shape) {
    return fixed(DataType.INT32, values.length, shape, buffer -> buffer.asIntBuffer().put(values));
  }

  public static Tensor of(float[] values, long... shape) {
    return fixed(DataType.FP32, values.length, shape, buffer -> buffer.asFloatBuffer().put(values));
  }

  public static Tensor of(double[] values, long... shape) {
    return fixed(DataType.FP64, values.length, shape, buffer -> buffer.asDoubleBuffer().put(values));
  }

  public static Tensor of(boolean[] values, long... shape) {
    return fixed(DataType.BOOL, values.length, shape, buffer -> {
      for (boolean value : values) {
        buffer.put((byte) (value ? 1 : 0));
      }
    });
  }

  /** Strings are sent as UTF-8. */
  public static Tensor of(String[] values, long... shape) {
    return of(Arrays.stream(values).map(value -> value.getBytes(UTF_8)).toArray(byte[][]::new), shape);
  }

  public static Tensor of(byte[][] values, long... shape) {
    long size = Arrays.stream(values).mapToLong(value -> Integer.BYTES + (long) value.length).sum();
    return filled(DataType.BYTES, values.length, shape, size, buffer -> {
      for (byte[] value : values) {
        buffer.putInt(value.length).put(value);
      }
    });
  }

  /** Any integer type. A value outside its range is refused; for UINT64 the 64 bits are taken as unsigned. */
  public static Tensor ofIntegers(DataType dataType, long[] values, long... shape) {
    if (!dataType.isInteger()) {
      throw new IllegalArgumentException(dataType + " is not an integer type");
    }
    return fixed(dataType, values.length, shape, buffer -> {
      for (long value : values) {
        if (extend(dataType, value) != value) {
          throw new IllegalArgumentException(value + " is outside " + dataType + "; use a wider type");
        }
        for (int i = 0; i < dataType.bytes; i++) {
          buffer.put((byte) (value >> Byte.SIZE * i));
        }
      }
    });
  }

  /** FP16, from the bits of each IEEE 754 half-precision number. */
  public static Tensor ofHalves(short[] bits, long... shape) {
    return fixed(DataType.FP16, bits.length, shape, buffer -> buffer.asShortBuffer().put(bits));
  }

  public DataType dataType() {
    return dataType;
  }

  /** The size of each dimension. The first counts rows. */
  public long[] shape() {
    return shape.clone();
  }

  /** Reads any integer type. For UINT64, take the 64 bits as unsigned. */
  public long[] toLongs() {
    ByteBuffer buffer = read(dataType.isInteger(), "integers");
    long[] values = new long[count];
    for (int i = 0; i < count; i++) {
      values[i] = extend(dataType, switch (dataType.bytes) {
        case 1 -> buffer.get();
        case 2 -> buffer.getShort();
        case 4 -> buffer.getInt();
        default -> buffer.getLong();
      });
    }
    return values;
  }

  public float[] toFloats() {
    float[] values = new float[count];
    read(DataType.FP32).asFloatBuffer().get(values);
    return values;
  }

  public double[] toDoubles() {
    double[] values = new double[count];
    read(DataType.FP64).asDoubleBuffer().get(values);
    return values;
  }

  /** The bits of each FP16 number. */
  public short[] toHalves() {
    short[] values = new short[count];
    read(DataType.FP16).asShortBuffer().get(values);
    return values;
  }

  public boolean[] toBooleans() {
    ByteBuffer buffer = read(DataType.BOOL);
    boolean[] values = new boolean[count];
    for (int i = 0; i < count; i++) {
      values[i] = buffer.get() != 0;
    }
    return values;
  }

  public byte[][] toBytes() {
    ByteBuffer buffer = read(DataType.BYTES);
    byte[][] values = new byte[count][];
    for (int i = 0; i < count; i++) {
      values[i] = new byte[buffer.getInt()];
      buffer.get(values[i]);
    }
    return values;
  }

  /** Bytes that are not UTF-8 become U+FFFD; {@link #toBytes} gives them exactly. */
  public String[] toStrings() {
    return Arrays.stream(toBytes()).map(value -> new String(value, UTF_8)).toArray(String[]::new);
  }

  @Override
  public boolean equals(Object other) {
    return other instanceof Tensor that
        && dataType == that.dataType && Arrays.equals(shape, that.shape) && data.equals(that.data);
  }

  @Override
  public int hashCode() {
    return data.hashCode();
  }

  @Override
  public String toString() {
    return dataType + Arrays.toString(shape);
  }

  ByteString data() {
    return data;
  }

  /** Checks that the data is exactly what the type and shape say, so that the readers need not. */
  static Tensor fromWire(DataType dataType, long[] shape, ByteString data) {
    int count = countOf(shape);
    if (dataType == DataType.BYTES ? !holdsStrings(data, count) : data.size() != (long) count * dataType.bytes) {
      throw new IllegalArgumentException(data.size() + " bytes do not fit " + dataType + Arrays.toString(shape));
    }
    return new Tensor(dataType, shape, count, data);
  }

  private static boolean holdsStrings(ByteString data, int count) {
    ByteBuffer buffer = data.asReadOnlyByteBuffer().order(ByteOrder.LITTLE_ENDIAN);
    for (int i = 0; i < count; i++) {
      int length = buffer.remaining() < Integer.BYTES ? -1 : buffer.getInt();
      if (length < 0 || length > buffer.remaining()) {
        return false;
      }
      buffer.position(buffer.position() + length);
    }
    return !buffer.hasRemaining();
  }

  private static Tensor fixed(DataType dataType, int count, long[] shape, Consumer<ByteBuffer> fill) {
    return filled(dataType, count, shape, (long) count * dataType.bytes, fill);
  }

  private static Tensor filled(DataType dataType, int count, long[] given, long size, Consumer<ByteBuffer> fill) {
    long[] shape = given.length == 0 ? new long[] {count} : given.clone();
    if (countOf(shape) != count) {
      throw new IllegalArgumentException("shape " + Arrays.toString(shape) + " does not fit " + count + " values");
    }
    byte[] bytes = new byte[Math.toIntExact(size)];
    fill.accept(ByteBuffer.wrap(bytes).order(ByteOrder.LITTLE_ENDIAN));
    return new Tensor(dataType, shape, count, UnsafeByteOperations.unsafeWrap(bytes));
  }

  private static int countOf(long[] shape) {
    long count = 1;
    for (long size : shape) {
      if (size < 0 || size > Integer.MAX_VALUE || count * size > Integer.MAX_VALUE) {
        throw new IllegalArgumentException("shape " + Arrays.toString(shape) + " is negative or too large");
      }
      count *= size;
    }
    return (int) count;
  }

  /** The value that the type's low bits stand for. */
  private static long extend(DataType dataType, long bits) {
    int spare = Long.SIZE - Byte.SIZE * dataType.bytes;
    return dataType.isSigned() ? bits << spare >> spare : bits << spare >>> spare;
  }

  private ByteBuffer read(DataType wanted) {
    return read(dataType == wanted, wanted.name());
  }

  private ByteBuffer read(boolean fits, String wanted) {
    if (!fits) {
      throw new IllegalStateException("the tensor holds " + dataType + ", not " + wanted);
    }
    return data.asReadOnlyByteBuffer().order(ByteOrder.LITTLE_ENDIAN);
  }
}
