package freshrank.client;

import freshrank.client.FreshrankException.DeadlineExceeded;
import freshrank.client.FreshrankException.NotFound;
import freshrank.client.FreshrankException.Unavailable;
import io.grpc.Deadline;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import java.util.function.LongConsumer;
import java.util.function.Supplier;

/** Asks for a model's metadata until it shows a version. Its polls follow one another, so it needs no lock. */
final class VersionWait {
  private static final long LONGEST_POLL_NANOS = TimeUnit.MILLISECONDS.toNanos(50);

  private final CompletableFuture<Long> result = new CompletableFuture<>();
  private final String model;
  private final long version;
  private final Deadline deadline;
  private final Supplier<CompletableFuture<ModelMetadata>> ask;
  private final LongConsumer onReached;
  private long pauseNanos = TimeUnit.MILLISECONDS.toNanos(1);
  private String seen = "no replica has answered";

  VersionWait(
      String model, long version, Deadline deadline, Supplier<CompletableFuture<ModelMetadata>> ask,
      LongConsumer onReached) {
    this.model = model;
    this.version = version;
    this.deadline = deadline;
    this.ask = ask;
    this.onReached = onReached;
  }

  CompletableFuture<Long> start() {
    poll();
    return result;
  }

  private void poll() {
    if (deadline.isExpired()) {
      result.completeExceptionally(
          new DeadlineExceeded("model \"" + model + "\" did not reach version " + version + ": " + seen));
    } else if (!result.isDone()) {
      ask.get().whenComplete(this::consider);
    }
  }

  private void consider(ModelMetadata metadata, Throwable failure) {
    if (failure == null) {
      long newest = metadata.versions().stream().reduce(0L, Math::max);
      if (newest >= version) {
        if (!metadata.platform().equals("route")) { // whose versions are those of several models
          onReached.accept(newest);
        }
        result.complete(newest);
        return;
      }
      seen = "it serves version " + newest;
    } else if (failure instanceof NotFound || failure instanceof Unavailable) {
      seen = failure.getMessage();
    } else if (!(failure instanceof DeadlineExceeded)) {
      result.completeExceptionally(failure);
      return;
    }
    pauseNanos = Math.min(pauseNanos * 5 / 4, LONGEST_POLL_NANOS);
    Background.after(Math.min(pauseNanos, deadline.timeRemaining(TimeUnit.NANOSECONDS)), this::poll);
  }
}
