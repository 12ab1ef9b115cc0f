package freshrank.client;

import java.util.Map;
import java.util.NoSuchElementException;

/** A model's outputs by name, all computed by one version. */
public record Prediction(long version, Map<String, Tensor> outputs) {
  /** Throws {@link NoSuchElementException} if the reply has no such output. */
  public Tensor output(String name) {
    Tensor tensor = outputs.get(name);
    if (tensor == null) {
      throw new NoSuchElementException("there is no output \"" + name + "\" among " + outputs.keySet());
    }
    return tensor;
  }
}
