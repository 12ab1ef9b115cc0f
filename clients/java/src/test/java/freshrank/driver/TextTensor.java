package freshrank.driver;

import freshrank.client.DataType;
import freshrank.client.Tensor;
import java.lang.reflect.Array;
import java.math.BigInteger;
import java.util.Arrays;
import java.util.HashMap;
import java.util.Map;
import java.util.function.Function;

/** A tensor with each element as text, so that no JSON library rounds one. */
record TextTensor(DataType datatype, long[] shape, String[] data) {
  static Map<String, Tensor> read(Map<String, TextTensor> tensors) {
    Map<String, Tensor> made = new HashMap<>();
    tensors.forEach((name, tensor) -> made.put(name, tensor.read()));
    return made;
  }

  static Map<String, TextTensor> write(Map<String, Tensor> tensors) {
    Map<String, TextTensor> written = new HashMap<>();
    tensors.forEach((name, t) -> written.put(name, new TextTensor(t.dataType(), t.shape(), texts(t))));
    return written;
  }

  private Tensor read() {
    return switch (datatype) {
      case BOOL -> Tensor.of(parsed(new boolean[data.length], Boolean::parseBoolean), shape);
      case INT32 -> Tensor.of(parsed(new int[data.length], Integer::parseInt), shape);
      case INT64 -> Tensor.of(parsed(new long[data.length], Long::parseLong), shape);
      case FP16 -> Tensor.ofHalves(parsed(new short[data.length], text -> (short) Integer.parseInt(text)), shape);
      case FP32 -> Tensor.of(parsed(new float[data.length], Float::parseFloat), shape);
      case FP64 -> Tensor.of(parsed(new double[data.length], Double::parseDouble), shape);
      case BYTES -> Tensor.of(data, shape);
      default ->
          Tensor.ofIntegers(datatype, parsed(new long[data.length], text -> new BigInteger(text).longValue()), shape);
    };
  }

  private <A> A parsed(A array, Function<String, Object> parse) {
    for (int i = 0; i < data.length; i++) {
      Array.set(array, i, parse.apply(data[i]));
    }
    return array;
  }

  private static String[] texts(Tensor tensor) {
    return switch (tensor.dataType()) {
      case BOOL -> printed(tensor.toBooleans(), Object::toString);
      case UINT64 -> printed(tensor.toLongs(), value -> Long.toUnsignedString((Long) value));
      case FP16 -> printed(tensor.toHalves(), value -> Integer.toString(Short.toUnsignedInt((Short) value)));
      case FP32 -> printed(tensor.toFloats(), Object::toString);
      case FP64 -> printed(tensor.toDoubles(), Object::toString);
      case BYTES -> tensor.toStrings();
      default -> printed(tensor.toLongs(), Object::toString);
    };
  }

  private static String[] printed(Object array, Function<Object, String> print) {
    String[] texts = new String[Array.getLength(array)];
    Arrays.setAll(texts, i -> print.apply(Array.get(array, i)));
    return texts;
  }
}
