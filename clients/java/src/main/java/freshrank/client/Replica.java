package freshrank.client;

import io.grpc.ChannelCredentials;
import io.grpc.ConnectivityState;
import io.grpc.ManagedChannel;
import io.grpc.netty.shaded.io.grpc.netty.NettyChannelBuilder;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.time.Duration;
import java.util.List;
import java.util.concurrent.TimeUnit;
import java.util.stream.Stream;

/** One address of a target, with its connections. The pool's lock guards it. */
final class Replica {
  // After a failure gRPC's back-off grows to two minutes, which is too long to go without a restarted replica.
  private static final long RECONNECT_EVERY_NANOS = 1_000_000_000;
  // A replica that is behind holds each call for a while before it refuses, so the next calls go elsewhere.
  private static final long AVOID_FOR_NANOS = 500_000_000;
  // A connection that stays silent while calls are open is pinged. Triton hangs up on the fourth ping that it gets with
  // no reply between, so the interval is at least the client's timeout.
  private static final long SHORTEST_PING_SECONDS = 30;
  private static final long PING_TIMEOUT_SECONDS = 10;

  final Target target;
  final InetAddress address;
  final List<ManagedChannel> channels;
  private int turn;
  private volatile long avoidUntil = System.nanoTime();
  private long reconnectedAt = System.nanoTime();

  /** How to open connections. The server name is null where it is the target's host. */
  record Dialer(ChannelCredentials credentials, String serverName, int connections, Duration timeout) {
    /** The channel does not connect until it is asked to. */
    ManagedChannel channel(Target target, InetAddress address) {
      return NettyChannelBuilder.forAddress(new InetSocketAddress(address, target.port()), credentials)
          .overrideAuthority(serverName == null ? target.toString() : serverName)
          .maxInboundMessageSize(Integer.MAX_VALUE)
          .keepAliveTime(Math.max(SHORTEST_PING_SECONDS, timeout.toSeconds()), TimeUnit.SECONDS)
          .keepAliveTimeout(PING_TIMEOUT_SECONDS, TimeUnit.SECONDS)
          .build();
    }
  }

  Replica(Target target, InetAddress address, Dialer dialer) {
    this.target = target;
    this.address = address;
    channels = Stream.generate(() -> dialer.channel(target, address)).limit(dialer.connections()).toList();
    channels.forEach(channel -> channel.getState(true));
  }

  /** The next open connection in turn, or null. It wakes those that are idle or broken. */
  ManagedChannel nextReady() {
    if (System.nanoTime() - reconnectedAt > RECONNECT_EVERY_NANOS) {
      reconnectedAt = System.nanoTime();
      channels.forEach(ManagedChannel::resetConnectBackoff);
    }
    for (int step = 0; step < channels.size(); step++) {
      turn = (turn + 1) % channels.size();
      if (channels.get(turn).getState(true) == ConnectivityState.READY) {
        return channels.get(turn);
      }
    }
    return null;
  }

  /** Any thread may call it. */
  void avoid() {
    avoidUntil = System.nanoTime() + AVOID_FOR_NANOS;
  }

  boolean isAvoided() {
    return System.nanoTime() - avoidUntil < 0;
  }

  boolean isReady() {
    return channels.stream().anyMatch(channel -> channel.getState(false) == ConnectivityState.READY);
  }

  boolean isBroken() {
    return channels.stream().allMatch(channel -> channel.getState(false) == ConnectivityState.TRANSIENT_FAILURE);
  }

  /** The calls in flight finish. */
  void close() {
    channels.forEach(ManagedChannel::shutdown);
  }

  @Override
  public String toString() {
    return address.getHostAddress() + ":" + target.port();
  }
}
