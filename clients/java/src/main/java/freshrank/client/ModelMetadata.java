package freshrank.client;

import java.util.List;

/** A model as one replica serves it. The versions are those that can be asked for, oldest first. */
public record ModelMetadata(
    String name, List<Long> versions, String platform, List<TensorMetadata> inputs, List<TensorMetadata> outputs) {
  /** An input or an output. The shape has -1 where any size will do. */
  public record TensorMetadata(String name, DataType dataType, List<Long> shape) {}
}
