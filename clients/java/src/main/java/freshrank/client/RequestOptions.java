package freshrank.client;

import freshrank.client.wire.Inference.InferParameter;
import freshrank.client.wire.Inference.ModelInferRequest;
import java.time.Duration;
import java.util.Map;
import java.util.Objects;
import java.util.StringJoiner;
import java.util.TreeMap;
import java.util.function.UnaryOperator;

/** Choices for one call. It is immutable: begin with {@link #DEFAULT}, and each method returns a changed copy. */
public final class RequestOptions {
  public static final RequestOptions DEFAULT = new RequestOptions(ModelInferRequest.getDefaultInstance(), null);

  final ModelInferRequest template;
  final Duration timeout; // null for the client's

  private RequestOptions(ModelInferRequest template, Duration timeout) {
    this.template = template;
    this.timeout = timeout;
  }

  /** Bounds the call with its retries. */
  public RequestOptions withTimeout(Duration timeout) {
    return new RequestOptions(template, Objects.requireNonNull(timeout, "timeout"));
  }

  /** Chooses the outputs to return. The default is all. */
  public RequestOptions withOutputs(String... names) {
    return changed(request -> {
      request.clearOutputs();
      for (String name : names) {
        request.addOutputsBuilder().setName(name);
      }
      return request;
    });
  }

  /** Asks for exactly this version, even if a monotonic client has seen a later one. The default is the newest. */
  public RequestOptions withVersion(long version) {
    return changed(request -> request.setModelVersion(Long.toString(version)));
  }

  /** Asks for this version or a later one. A replica that is behind refuses, and another is tried. */
  public RequestOptions withMinVersion(long version) {
    return withInteger("min_version", version);
  }

  /** Orders the request among those that wait; 1 is the highest. */
  public RequestOptions withPriority(int priority) {
    return withInteger("priority", priority);
  }

  /** Names the output whose values order the candidates in a ranking. The default is the first of floats. */
  public RequestOptions withRankBy(String output) {
    return withParameter("top_k_output", output);
  }

  /** Chooses the column, counted from 0, where that output has several for each candidate. */
  public RequestOptions withRankByColumn(int column) {
    return withInteger("top_k_column", column);
  }

  /**
   * Orders by a blend of outputs, with these weights in place of the model's own for the same outputs. The blended score
   * is returned as the output {@code top_k_scores}.
   */
  public RequestOptions withRankByWeights(Map<String, ? extends Number> weights) {
    StringJoiner json = new StringJoiner(",", "{", "}");
    new TreeMap<>(weights).forEach((name, weight) ->
        json.add('"' + name.replace("\\", "\\\\").replace("\"", "\\\"") + "\":" + weight.doubleValue()));
    return withParameter("top_k_weights", json.toString());
  }

  /** Sends a request parameter, such as the one that a route's {@code split_by} names. */
  public RequestOptions withParameter(String name, String value) {
    return changed(request -> request.putParameters(name, InferParameter.newBuilder().setStringParam(value).build()));
  }

  /** Raises a parameter that holds the oldest acceptable version to floor, unless an exact version is asked for. */
  RequestOptions withFloor(String name, long floor) {
    InferParameter asked = template.getParametersOrDefault(name, InferParameter.getDefaultInstance());
    boolean raises = floor > Math.max(asked.getInt64Param(), 0) && !asked.hasStringParam();
    return raises && template.getModelVersion().isEmpty() ? withInteger(name, floor) : this;
  }

  RequestOptions withInteger(String name, long value) {
    return changed(request -> request.putParameters(name, InferParameter.newBuilder().setInt64Param(value).build()));
  }

  private RequestOptions changed(UnaryOperator<ModelInferRequest.Builder> change) {
    return new RequestOptions(change.apply(template.toBuilder()).build(), timeout);
  }
}
