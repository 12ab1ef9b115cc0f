package freshrank.client;

import freshrank.client.FreshrankException.Unavailable;
import io.grpc.ManagedChannel;
import java.net.InetAddress;
import java.net.UnknownHostException;
import java.util.ArrayList;
import java.util.HashSet;
import java.util.List;
import java.util.Set;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.TimeUnit;

/**
 * Follows the targets' addresses and chooses a connection for each attempt.
 *
 * <p>gRPC's own balancer is not used for two reasons. It cannot send a retry to another replica than the one that
 * refused, and it looks a name up again only when a connection breaks, so it never finds a replica that was added.
 */
final class Pool {
  private static final long LOOKUP_EVERY_NANOS = TimeUnit.SECONDS.toNanos(30);
  private static final long LOOKUP_AT_MOST_NANOS = TimeUnit.SECONDS.toNanos(1); // however often calls fail

  record Choice(Replica replica, ManagedChannel channel) {}

  final List<Target> targets;
  private final Replica.Dialer dialer;
  private final HostLookup lookup;
  private final List<Replica> replicas = new ArrayList<>();
  private final Set<Target> unresolved; // their first lookup has not ended
  private final Set<Target> doubted = new HashSet<>(); // a call has failed since their last lookup
  private int turn = ThreadLocalRandom.current().nextInt(1 << 16);
  private String lookupFailure = "the lookup found none";
  private boolean closed;

  private Pool(List<Target> targets, Replica.Dialer dialer, HostLookup lookup) {
    this.targets = targets;
    this.dialer = dialer;
    this.lookup = lookup;
    unresolved = new HashSet<>(targets);
  }

  static Pool open(List<Target> targets, Replica.Dialer dialer, HostLookup lookup) {
    // A bad certificate or name fails here, on the caller's thread. These channels never connect.
    targets.forEach(target -> dialer.channel(target, InetAddress.getLoopbackAddress()).shutdownNow());
    Pool pool = new Pool(targets, dialer, lookup);
    targets.forEach(target -> Background.after(0, () -> pool.lookUp(target)));
    return pool;
  }

  /**
   * An open connection, by preference on a replica that has failed neither this call nor a recent one. It is null
   * while it is worth waiting for a lookup or a connection.
   */
  synchronized Choice choose(List<Replica> tried) {
    if (closed) {
      throw new IllegalStateException("the client is closed");
    }
    Choice best = null;
    int bestCost = Integer.MAX_VALUE;
    int start = turn;
    for (int step = 1; step <= replicas.size() && bestCost > 0; step++) {
      int place = (start + step) % replicas.size();
      Replica replica = replicas.get(place);
      int cost = 2 * (tried.lastIndexOf(replica) + 1) + (replica.isAvoided() ? 1 : 0);
      ManagedChannel channel = cost < bestCost ? replica.nextReady() : null;
      if (channel != null) {
        best = new Choice(replica, channel);
        bestCost = cost;
        turn = place;
      }
    }
    if (best != null || !unresolved.isEmpty() || !replicas.stream().allMatch(Replica::isBroken)) {
      return best;
    }
    if (replicas.isEmpty()) {
      throw new Unavailable(targets + " has no address: " + lookupFailure);
    }
    // A call on a broken connection fails at once, and says what broke it.
    turn = (turn + 1) % replicas.size();
    return new Choice(replicas.get(turn), replicas.get(turn).channels.get(0));
  }

  /** Whether an open connection leads to a replica that has failed neither this call nor a recent one. */
  synchronized boolean hasHealthyReplica(List<Replica> tried) {
    return replicas.stream().anyMatch(replica -> !tried.contains(replica) && !replica.isAvoided() && replica.isReady());
  }

  /** Asks for every name to be looked up again soon. */
  synchronized void doubt() {
    doubted.addAll(targets);
  }

  synchronized void close() {
    closed = true;
    replicas.forEach(Replica::close);
    replicas.clear();
  }

  private void lookUp(Target target) {
    List<InetAddress> addresses = List.of();
    try {
      addresses = List.of(lookup.addressesOf(target.host()));
    } catch (UnknownHostException | RuntimeException failure) {
      synchronized (this) {
        lookupFailure = failure.toString();
      }
    }
    setAddresses(target, addresses);
    awaitNextLookup(target, System.nanoTime());
  }

  private void awaitNextLookup(Target target, long lastLookup) {
    Background.after(LOOKUP_AT_MOST_NANOS, () -> {
      boolean due;
      synchronized (this) {
        if (closed) {
          return;
        }
        due = doubted.remove(target) || System.nanoTime() - lastLookup >= LOOKUP_EVERY_NANOS;
      }
      if (due) {
        lookUp(target);
      } else {
        awaitNextLookup(target, lastLookup);
      }
    });
  }

  /** With no addresses the known ones are kept: the replicas may well outlive a resolver's failure. */
  private synchronized void setAddresses(Target target, List<InetAddress> addresses) {
    unresolved.remove(target);
    if (closed || addresses.isEmpty()) {
      return;
    }
    Set<InetAddress> added = new HashSet<>(addresses);
    for (Replica replica : List.copyOf(replicas)) {
      if (replica.target.equals(target) && !added.remove(replica.address)) {
        replicas.remove(replica);
        replica.close();
      }
    }
    added.forEach(address -> replicas.add(new Replica(target, address, dialer)));
  }
}
