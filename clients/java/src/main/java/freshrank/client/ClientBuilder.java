package freshrank.client;

import io.grpc.ChannelCredentials;
import io.grpc.InsecureChannelCredentials;
import io.grpc.TlsChannelCredentials;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.net.InetAddress;
import java.nio.file.Path;
import java.time.Duration;
import java.util.List;
import java.util.Objects;

/** Says how to call the servers. A value out of range throws {@link IllegalArgumentException}. */
public final class ClientBuilder {
  private static final int MAX_CONNECTIONS = 64;
  private static final int MAX_ATTEMPTS = 100;

  private final List<String> targets;
  private int connections = 2;
  private int maxAttempts = 10;
  private Duration timeout = Duration.ofSeconds(30);
  private boolean monotonic;
  private String token = "";
  private String serverName;
  private TlsChannelCredentials.Builder tls;
  private HostLookup lookup = InetAddress::getAllByName;

  ClientBuilder(List<String> targets) {
    if (targets.isEmpty()) {
      throw new IllegalArgumentException("there is no target; give one such as localhost:8001");
    }
    this.targets = List.copyOf(targets);
  }

  /** The number of TCP connections to each replica, up to 64. One reaches one gateway. The default is 2. */
  public ClientBuilder connections(int count) {
    connections = within("connections", count, MAX_CONNECTIONS);
    return this;
  }

  /** How often a call is sent while it meets UNAVAILABLE, up to 100. The default is 10. */
  public ClientBuilder maxAttempts(int count) {
    maxAttempts = within("maxAttempts", count, MAX_ATTEMPTS);
    return this;
  }

  /** Bounds each call, with its retries, that does not give its own timeout. The default is 30 seconds. */
  public ClientBuilder timeout(Duration timeout) {
    if (timeout.isNegative() || timeout.isZero()) {
      throw new IllegalArgumentException("timeout is " + timeout + "; it must be positive");
    }
    this.timeout = timeout;
    return this;
  }

  /** Makes each prediction ask for at least the highest version of its model that the client has seen. */
  public ClientBuilder monotonic(boolean monotonic) {
    this.monotonic = monotonic;
    return this;
  }

  /** Sends a bearer token with every call. White space round it, as from a file, is dropped. */
  public ClientBuilder token(String token) {
    String plain = token.replaceFirst("^\uFEFF", "").strip();
    if (!plain.matches("[ -~]*")) {
      throw new IllegalArgumentException("the token must be one line of printable ASCII");
    }
    this.token = plain;
    return this;
  }

  /** Turns on TLS, trusting the JVM's authorities. */
  public ClientBuilder tls() {
    if (tls == null) {
      tls = TlsChannelCredentials.newBuilder();
    }
    return this;
  }

  /** Turns on TLS, trusting only the authorities in a PEM file. */
  public ClientBuilder tls(Path authorities) {
    try {
      tls().tls.trustManager(authorities.toFile());
    } catch (IOException problem) {
      throw new UncheckedIOException(problem);
    }
    return this;
  }

  /** Turns on mutual TLS, with a PEM certificate chain and its unencrypted PKCS #8 key. */
  public ClientBuilder clientCertificate(Path chain, Path key) {
    try {
      tls().tls.keyManager(chain.toFile(), key.toFile());
    } catch (IOException problem) {
      throw new UncheckedIOException(problem);
    }
    return this;
  }

  /** The name that the servers' certificates carry, where it is not the target's host. */
  public ClientBuilder serverName(String name) {
    serverName = Objects.requireNonNull(name, "name");
    return this;
  }

  /** Replaces the system's resolver. */
  public ClientBuilder hostLookup(HostLookup lookup) {
    this.lookup = Objects.requireNonNull(lookup, "lookup");
    return this;
  }

  /** Starts to connect. The servers need not be up yet. */
  public Client build() {
    List<Target> parsed = targets.stream().map(text -> Target.parse(text, tls != null)).distinct().toList();
    ChannelCredentials credentials = tls == null ? InsecureChannelCredentials.create() : tls.build();
    Pool pool = Pool.open(parsed, new Replica.Dialer(credentials, serverName, connections, timeout), lookup);
    return new Client(new Caller(pool, token), timeout, maxAttempts, monotonic);
  }

  private static int within(String name, int value, int limit) {
    if (value < 1 || value > limit) {
      throw new IllegalArgumentException(name + " is " + value + "; it must be 1 to " + limit);
    }
    return value;
  }
}
