package freshrank.client;

import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Executor;
import java.util.concurrent.Executors;
import java.util.concurrent.TimeUnit;

/** Runs retries and lookups. They may block, or complete a caller's future, so the common pool is not used. */
final class Background {
  private static final Executor THREADS = Executors.newCachedThreadPool(task -> {
    Thread thread = new Thread(task, "freshrank-client");
    thread.setDaemon(true);
    return thread;
  });

  private Background() {}

  static void after(long nanoseconds, Runnable task) {
    CompletableFuture.delayedExecutor(nanoseconds, TimeUnit.NANOSECONDS, THREADS).execute(task);
  }
}
