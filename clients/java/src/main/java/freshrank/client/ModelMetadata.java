package freshrank.client;

import java.util.List;

/**
 * A model as one replica serves it. The versions are those that can be asked for, oldest first. The optional inputs may
 * be left out, since the server holds features.
 */
public record ModelMetadata(
    String name,
    List<Long> versions,
    String platform,
    List<TensorMetadata> inputs,
    List<TensorMetadata> outputs,
    List<String> optionalInputs) {
  public ModelMetadata(
      String name, List<Long> versions, String platform, List<TensorMetadata> inputs, List<TensorMetadata> outputs) {
    this(name, versions, platform, inputs, outputs, List.of());
  }

  /** An input or an output. The shape has -1 where any size will do. */
  public record TensorMetadata(String name, DataType dataType, List<Long> shape) {}
}
