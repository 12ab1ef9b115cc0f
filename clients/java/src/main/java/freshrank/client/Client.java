package freshrank.client;

import static freshrank.client.wire.GRPCInferenceServiceGrpc.getModelInferMethod;
import static freshrank.client.wire.GRPCInferenceServiceGrpc.getModelMetadataMethod;
import static freshrank.client.wire.GRPCInferenceServiceGrpc.getModelReadyMethod;
import static freshrank.client.wire.GRPCInferenceServiceGrpc.getServerReadyMethod;

import freshrank.client.FreshrankException.DeadlineExceeded;
import freshrank.client.FreshrankException.InvalidRequest;
import freshrank.client.FreshrankException.Unavailable;
import freshrank.client.wire.Inference.ModelInferRequest;
import freshrank.client.wire.Inference.ModelMetadataRequest;
import freshrank.client.wire.Inference.ModelReadyRequest;
import freshrank.client.wire.Inference.ServerReadyRequest;
import io.grpc.Deadline;
import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.CancellationException;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.TimeUnit;
import java.util.function.Function;

/**
 * Calls one or more Freshrank replicas over gRPC. Make one and share it: it is safe for concurrent use.
 *
 * <p>A blocking call throws {@link FreshrankException}, and the future of its asynchronous form fails with the same.
 * Interrupting the thread, or cancelling the future, cancels a prediction on the server too.
 */
public final class Client implements AutoCloseable {
  private final Caller caller;
  private final Duration timeout;
  private final int maxAttempts;
  private final boolean monotonic;
  private final Map<String, Long> highest = new ConcurrentHashMap<>(); // only models that a server has answered for
  private final Map<String, Set<String>> arms = new ConcurrentHashMap<>(); // by route, the models that have answered

  Client(Caller caller, Duration timeout, int maxAttempts, boolean monotonic) {
    this.caller = caller;
    this.timeout = timeout;
    this.maxAttempts = maxAttempts;
    this.monotonic = monotonic;
  }

  /** Each target is a gRPC port, as {@code host:port}. Every address of a DNS name is a replica. */
  public static ClientBuilder builder(String... targets) {
    return new ClientBuilder(List.of(targets));
  }

  /** Scores one request. An input with one row beside longer ones stands for every row. */
  public Prediction predict(String model, Map<String, Tensor> inputs) {
    return predict(model, inputs, RequestOptions.DEFAULT);
  }

  public Prediction predict(String model, Map<String, Tensor> inputs, RequestOptions options) {
    return await(predictAsync(model, inputs, options));
  }

  public CompletableFuture<Prediction> predictAsync(String model, Map<String, Tensor> inputs, RequestOptions options) {
    return infer(model, inputs, options, Function.identity());
  }

  /**
   * Scores one user's candidates and returns the best topK, or all if there are fewer. Each of the user's tensors has
   * one row, and each of the candidates' has one row for each candidate.
   */
  public Ranking rank(String model, Map<String, Tensor> user, Map<String, Tensor> candidates, int topK) {
    return rank(model, user, candidates, topK, RequestOptions.DEFAULT);
  }

  public Ranking rank(
      String model, Map<String, Tensor> user, Map<String, Tensor> candidates, int topK, RequestOptions options) {
    return await(rankAsync(model, user, candidates, topK, options));
  }

  public CompletableFuture<Ranking> rankAsync(
      String model, Map<String, Tensor> user, Map<String, Tensor> candidates, int topK, RequestOptions options) {
    try {
      Map<String, Tensor> inputs = Codec.rankingInputs(user, candidates, topK);
      return infer(model, inputs, options.withInteger("top_k", topK), Codec::ranking);
    } catch (InvalidRequest failure) {
      return CompletableFuture.failedFuture(failure);
    }
  }

  /**
   * Ranks every item of a catalogue for one user, and returns the best topK, or all if there are fewer. Each of the
   * user's tensors has one row.
   */
  public Recommendation recommend(String model, Map<String, Tensor> user, Catalogue catalogue, int topK) {
    return recommend(model, user, catalogue, topK, RequestOptions.DEFAULT);
  }

  public Recommendation recommend(
      String model, Map<String, Tensor> user, Catalogue catalogue, int topK, RequestOptions options) {
    return await(recommendAsync(model, user, catalogue, topK, options));
  }

  public CompletableFuture<Recommendation> recommendAsync(
      String model, Map<String, Tensor> user, Catalogue catalogue, int topK, RequestOptions options) {
    RequestOptions all = options.withInteger("top_k", topK)
        .withParameter("candidates", catalogue.key)
        .withParameter("candidates_filter", catalogue.filter);
    try {
      return infer(model, Codec.rankingInputs(user, catalogue.inputs, topK), all, Codec::recommendation);
    } catch (InvalidRequest failure) {
      return CompletableFuture.failedFuture(failure);
    }
  }

  /** A model's inputs, outputs and versions. */
  public ModelMetadata metadata(String model) {
    return await(metadataAsync(model));
  }

  public CompletableFuture<ModelMetadata> metadataAsync(String model) {
    return metadata(model, deadline(timeout), maxAttempts);
  }

  /** Whether the next replica in turn takes requests. One that cannot be reached does not. */
  public boolean isReady() {
    return await(isReadyAsync());
  }

  /** Like {@link #isReady()}, for one model. */
  public boolean isReady(String model) {
    return await(isReadyAsync(model));
  }

  public CompletableFuture<Boolean> isReadyAsync() {
    ServerReadyRequest request = ServerReadyRequest.getDefaultInstance();
    return orUnready(caller.call(getServerReadyMethod(), request, reply -> reply.getReady(), deadline(timeout), 1));
  }

  public CompletableFuture<Boolean> isReadyAsync(String model) {
    ModelReadyRequest request = ModelReadyRequest.newBuilder().setName(model).build();
    return orUnready(caller.call(getModelReadyMethod(), request, reply -> reply.getReady(), deadline(timeout), 1));
  }

  /** Waits until some replica serves the version or a later one, and returns its newest. It need not be up yet. */
  public long waitForVersion(String model, long version, Duration timeout) {
    return await(waitForVersionAsync(model, version, timeout));
  }

  public CompletableFuture<Long> waitForVersionAsync(String model, long version, Duration timeout) {
    Deadline deadline = deadline(timeout);
    return new VersionWait(model, version, deadline, () -> metadata(model, deadline, 1), newest -> saw(model, newest))
        .start();
  }

  /** Lets the calls in flight finish, without waiting for them. Later ones fail with {@link IllegalStateException}. */
  @Override
  public void close() {
    caller.close();
  }

  private <R> CompletableFuture<R> infer(
      String model, Map<String, Tensor> inputs, RequestOptions options, Function<Prediction, R> finish) {
    Deadline deadline = deadline(options.timeout == null ? timeout : options.timeout);
    ModelInferRequest request = Codec.request(model, inputs, withFloors(model, options));
    return caller.call(getModelInferMethod(), request, reply -> {
      Prediction prediction = Codec.prediction(reply);
      String servedBy = prediction.servedBy();
      saw(servedBy.isEmpty() ? model : servedBy, prediction.version());
      if (monotonic && !servedBy.isEmpty()) {
        arms.computeIfAbsent(model, route -> ConcurrentHashMap.newKeySet()).add(servedBy);
      }
      return finish.apply(prediction);
    }, deadline, maxAttempts);
  }

  private CompletableFuture<ModelMetadata> metadata(String model, Deadline deadline, int attempts) {
    ModelMetadataRequest request = ModelMetadataRequest.newBuilder().setName(model).build();
    return caller.call(getModelMetadataMethod(), request, Codec::metadata, deadline, attempts);
  }

  /** Asks for the versions that have been seen. Each model of a route numbers its own. */
  private RequestOptions withFloors(String name, RequestOptions options) {
    if (!arms.containsKey(name)) {
      return options.withFloor("min_version", highest.getOrDefault(name, 0L));
    }
    RequestOptions raised = options;
    for (String arm : arms.get(name)) {
      raised = raised.withFloor("min_version." + arm, highest.get(arm));
    }
    return raised;
  }

  private void saw(String model, long version) {
    if (monotonic) {
      highest.merge(model, version, Math::max);
    }
  }

  private static Deadline deadline(Duration timeout) {
    return Deadline.after(TimeUnit.NANOSECONDS.convert(timeout), TimeUnit.NANOSECONDS);
  }

  private static CompletableFuture<Boolean> orUnready(CompletableFuture<Boolean> answer) {
    return answer.exceptionallyCompose(failure -> failure instanceof Unavailable || failure instanceof DeadlineExceeded
        ? CompletableFuture.completedFuture(false)
        : CompletableFuture.failedFuture(failure));
  }

  private static <R> R await(CompletableFuture<R> future) {
    try {
      return future.get();
    } catch (InterruptedException interruption) {
      future.cancel(false);
      Thread.currentThread().interrupt();
      throw new CancellationException("the thread was interrupted");
    } catch (ExecutionException wrapped) {
      if (wrapped.getCause() instanceof RuntimeException failure) {
        failure.fillInStackTrace(); // it was made on a thread of gRPC's, whose stack says nothing about the caller
        throw failure;
      }
      throw new IllegalStateException(wrapped.getCause());
    }
  }
}
