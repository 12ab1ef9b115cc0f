package freshrank.client;

import java.net.InetAddress;
import java.net.UnknownHostException;

/** Finds the addresses of a name, as {@link InetAddress#getAllByName} does. It may block. */
@FunctionalInterface
public interface HostLookup {
  InetAddress[] addressesOf(String host) throws UnknownHostException;
}
