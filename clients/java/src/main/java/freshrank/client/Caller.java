package freshrank.client;

import freshrank.client.FreshrankException.DeadlineExceeded;
import freshrank.client.FreshrankException.Unavailable;
import io.grpc.CallOptions;
import io.grpc.ClientCall;
import io.grpc.ConnectivityState;
import io.grpc.Context;
import io.grpc.Deadline;
import io.grpc.Metadata;
import io.grpc.MethodDescriptor;
import io.grpc.Status;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.TimeUnit;
import java.util.function.Function;

/** Sends a request again while the answer is UNAVAILABLE and the deadline and the budget allow. */
final class Caller {
  private static final Metadata.Key<String> AUTHORIZATION =
      Metadata.Key.of("authorization", Metadata.ASCII_STRING_MARSHALLER);
  private static final Metadata.Key<String> PUSHBACK =
      Metadata.Key.of("grpc-retry-pushback-ms", Metadata.ASCII_STRING_MARSHALLER);
  private static final long FIRST_PAUSE_NANOS = TimeUnit.MILLISECONDS.toNanos(10);
  private static final long LONGEST_PAUSE_NANOS = TimeUnit.SECONDS.toNanos(1);
  private static final long OPENING_POLL_NANOS = TimeUnit.MILLISECONDS.toNanos(2);

  private final Pool pool;
  private final String token;
  private final RetryBudget budget = new RetryBudget();

  Caller(Pool pool, String token) {
    this.pool = pool;
    this.token = token;
  }

  /** Cancelling the future, or the gRPC context that is current now, cancels the call. */
  <Q, A, R> CompletableFuture<R> call(
      MethodDescriptor<Q, A> method, Q request, Function<A, R> decode, Deadline deadline, int maxAttempts) {
    Call<Q, A, R> call = new Call<>(method, request, decode, deadline, maxAttempts);
    call.attempt();
    return call.result;
  }

  void close() {
    pool.close();
  }

  /** Doubles with each attempt, and is random in its upper half so that callers do not return together. */
  static long pauseAfter(int attempt) {
    long ceiling = Math.min(FIRST_PAUSE_NANOS << Math.min(attempt - 1, 16), LONGEST_PAUSE_NANOS);
    return ThreadLocalRandom.current().nextLong(ceiling / 2, ceiling);
  }

  /** How long the server asked the client to wait. A negative or malformed value forbids a retry. */
  private static long pushbackNanos(String milliseconds) {
    return milliseconds.matches("[0-9]{1,9}")
        ? TimeUnit.MILLISECONDS.toNanos(Long.parseLong(milliseconds))
        : Long.MAX_VALUE;
  }

  /** False for a call that reached no handler, and for one that a replica refused for being behind or still loading. */
  private static boolean mayBeOverload(Status status, Pool.Choice choice) {
    String reason = String.valueOf(status.getDescription());
    return status.getCode() == Status.Code.UNAVAILABLE
        && choice.channel().getState(false) == ConnectivityState.READY
        && !reason.contains("below min_version")
        && !reason.contains("is not ready:");
  }

  /** Its attempts follow one another, so its state needs no lock. */
  private final class Call<Q, A, R> {
    final CompletableFuture<R> result = new CompletableFuture<>();
    private final Context context = Context.current();
    private final List<Replica> tried = new ArrayList<>();
    private final MethodDescriptor<Q, A> method;
    private final Q request;
    private final Function<A, R> decode;
    private final Deadline deadline;
    private final int maxAttempts;
    private int attempts;
    private int backoffs;

    Call(MethodDescriptor<Q, A> method, Q request, Function<A, R> decode, Deadline deadline, int maxAttempts) {
      this.method = method;
      this.request = request;
      this.decode = decode;
      this.deadline = deadline;
      this.maxAttempts = maxAttempts;
    }

    void attempt() {
      if (result.isDone()) {
        return;
      }
      try {
        Pool.Choice choice = pool.choose(tried);
        if (choice != null) {
          send(choice);
        } else if (deadline.isExpired()) {
          fail(new DeadlineExceeded("no connection to " + pool.targets + " had opened"));
        } else {
          Background.after(OPENING_POLL_NANOS, context.wrap(this::attempt));
        }
      } catch (RuntimeException failure) {
        fail(failure);
      }
    }

    private void send(Pool.Choice choice) {
      tried.add(choice.replica());
      Metadata headers = new Metadata();
      if (!token.isEmpty()) {
        headers.put(AUTHORIZATION, "Bearer " + token);
      }
      ClientCall<Q, A> call = choice.channel().newCall(method, CallOptions.DEFAULT.withDeadline(deadline));
      call.start(new ClientCall.Listener<>() {
        private A reply;

        @Override
        public void onMessage(A message) {
          reply = message;
        }

        @Override
        public void onClose(Status status, Metadata trailers) {
          finish(choice, status, trailers, reply);
        }
      }, headers);
      call.request(1);
      call.sendMessage(request);
      call.halfClose();
      result.whenComplete((value, failure) -> {
        if (result.isCancelled()) {
          call.cancel("the caller cancelled", null);
        }
      });
    }

    private void finish(Pool.Choice choice, Status status, Metadata trailers, A reply) {
      Replica replica = choice.replica();
      try {
        if (status.getCode() == Status.Code.CANCELLED && (context.isCancelled() || result.isCancelled())) {
          result.cancel(false);
        } else if (!status.isOk()) {
          FreshrankException failure = FreshrankException.from(status, replica.toString());
          if (failure instanceof Unavailable || failure instanceof DeadlineExceeded) {
            replica.avoid();
          }
          fail(failure, mayBeOverload(status, choice), trailers.get(PUSHBACK));
        } else if (reply == null) {
          fail(new FreshrankException.ServerFailure(replica + " sent no reply"));
        } else {
          budget.recordSuccess();
          result.complete(decode.apply(reply));
        }
      } catch (RuntimeException failure) {
        result.completeExceptionally(failure);
      }
    }

    private void fail(RuntimeException failure) {
      fail(failure, false, null);
    }

    /** The pushback is null unless the server sent one. */
    private void fail(RuntimeException failure, boolean overloaded, String pushback) {
      if (failure instanceof Unavailable) {
        pool.doubt();
        boolean hasHealthyReplica = pool.hasHealthyReplica(tried);
        boolean allowed = maxAttempts > 1 && (!overloaded || hasHealthyReplica || budget.recordFailure());
        // A pushback speaks for one replica, unless it forbids any retry.
        boolean heeded = pushback != null && (pushbackNanos(pushback) == Long.MAX_VALUE || !hasHealthyReplica);
        backoffs = heeded ? 0 : backoffs + 1;
        long pause = heeded ? pushbackNanos(pushback) : pauseAfter(backoffs);
        if (allowed && ++attempts < maxAttempts && deadline.timeRemaining(TimeUnit.NANOSECONDS) > pause) {
          Background.after(pause, context.wrap(this::attempt));
          return;
        }
      }
      result.completeExceptionally(failure);
    }
  }
}
