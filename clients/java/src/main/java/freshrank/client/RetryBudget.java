package freshrank.client;

/** Keeps retries from multiplying the load on replicas that are all overloaded, as gRPC's proposal A6 describes. */
final class RetryBudget {
  // A failure costs ten successes. Retries stop at half the balance, which is 20 failures from a full one.
  private static final int FULL = 400;
  private static final int FAILURE_COST = 10;

  private int balance = FULL;

  synchronized void recordSuccess() {
    balance = Math.min(balance + 1, FULL);
  }

  /** Whether the call may be sent again. */
  synchronized boolean recordFailure() {
    balance = Math.max(balance - FAILURE_COST, 0);
    return balance > FULL / 2;
  }
}
