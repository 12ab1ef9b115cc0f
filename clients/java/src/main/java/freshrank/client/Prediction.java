package freshrank.client;

import java.util.Map;
import java.util.NoSuchElementException;

/**
 * A model's outputs by name, all computed by one version. {@code servedBy} is the model that a route chose, and is
 * empty if the call named a model. {@code featureVersions} has, by key, the version of each feature set that inputs
 * were filled from. {@code requestId} names the request in the prediction log, and is empty if the model has none.
 */
public record Prediction(
    long version, Map<String, Tensor> outputs, String servedBy, Map<String, Long> featureVersions, String requestId) {
  public Prediction(long version, Map<String, Tensor> outputs) {
    this(version, outputs, "", Map.of(), "");
  }

  /** Throws {@link NoSuchElementException} if the reply has no such output. */
  public Tensor output(String name) {
    Tensor tensor = outputs.get(name);
    if (tensor == null) {
      throw new NoSuchElementException("there is no output \"" + name + "\" among " + outputs.keySet());
    }
    return tensor;
  }
}
