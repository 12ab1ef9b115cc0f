package freshrank.client;

import java.util.Map;

/**
 * The best items of a catalogue, best first. Row i of each output belongs to entry i of {@code keys}. The last three
 * components are as in {@link Prediction}.
 */
public record Recommendation(
    long version,
    Tensor keys,
    Map<String, Tensor> outputs,
    String servedBy,
    Map<String, Long> featureVersions,
    String requestId) {
  /** Throws {@link java.util.NoSuchElementException} if the reply has no such output. */
  public Tensor output(String name) {
    return new Prediction(version, outputs).output(name);
  }
}
