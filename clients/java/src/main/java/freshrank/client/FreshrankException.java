package freshrank.client;

import io.grpc.Status;

/** What a call can throw. The message has the server's own text, where the server gave one. */
@SuppressWarnings("serial")
public abstract sealed class FreshrankException extends RuntimeException {
  private FreshrankException(String message) {
    super(message);
  }

  /** The request is wrong, and sending it again will not help. */
  public static final class InvalidRequest extends FreshrankException {
    InvalidRequest(String message) {
      super(message);
    }
  }

  /** No such model, or no such version among those retained. */
  public static final class NotFound extends FreshrankException {
    NotFound(String message) {
      super(message);
    }
  }

  /** The request is over one of the server's limits. */
  public static final class TooLarge extends FreshrankException {
    TooLarge(String message) {
      super(message);
    }
  }

  /** The token is missing or wrong. */
  public static final class Unauthenticated extends FreshrankException {
    Unauthenticated(String message) {
      super(message);
    }
  }

  /** Every attempt met a replica that was unreachable, not ready, overloaded or behind. */
  public static final class Unavailable extends FreshrankException {
    Unavailable(String message) {
      super(message);
    }
  }

  /** The timeout passed first. */
  public static final class DeadlineExceeded extends FreshrankException {
    DeadlineExceeded(String message) {
      super(message);
    }
  }

  /** The server failed, or its reply cannot be read. */
  public static final class ServerFailure extends FreshrankException {
    ServerFailure(String message) {
      super(message);
    }
  }

  static FreshrankException from(Status status, String address) {
    String text = address + ": " + status.getDescription();
    if (status.getCause() != null) {
      text += " (" + status.getCause().getMessage() + ")";
    }
    FreshrankException failure = switch (status.getCode()) {
      case INVALID_ARGUMENT -> new InvalidRequest(text);
      case NOT_FOUND -> new NotFound(text);
      case RESOURCE_EXHAUSTED -> new TooLarge(text);
      case UNAUTHENTICATED, PERMISSION_DENIED -> new Unauthenticated(text);
      case UNAVAILABLE -> new Unavailable(text);
      case DEADLINE_EXCEEDED -> new DeadlineExceeded(text);
      // A gRPC server that is stopping cancels the calls that have arrived but not yet reached a handler.
      // A cancellation with a cause is gRPC's own, for a reply that it could not parse.
      case CANCELLED ->
          status.getCause() == null ? new Unavailable(address + " dropped the call") : new ServerFailure(text);
      // grpc-java alone reports it this way when a server that stops at once ends the connection under a call.
      case INTERNAL ->
          text.contains("GOAWAY") ? new Unavailable(text) : new ServerFailure(status.getCode() + ": " + text);
      default -> new ServerFailure(status.getCode() + ": " + text);
    };
    failure.initCause(status.getCause());
    return failure;
  }
}
