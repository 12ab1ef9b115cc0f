package freshrank.client;

import java.util.List;
import java.util.Map;

/**
 * The best candidates, best first. Row i of each output belongs to the candidate at {@code positions.get(i)}, counted
 * from 0 among those that were sent. The last three components are as in {@link Prediction}.
 */
public record Ranking(
    long version,
    List<Integer> positions,
    Map<String, Tensor> outputs,
    String servedBy,
    Map<String, Long> featureVersions,
    String requestId) {
  public Ranking(long version, List<Integer> positions, Map<String, Tensor> outputs) {
    this(version, positions, outputs, "", Map.of(), "");
  }

  /** Throws {@link java.util.NoSuchElementException} if the reply has no such output. */
  public Tensor output(String name) {
    return new Prediction(version, outputs).output(name);
  }
}
