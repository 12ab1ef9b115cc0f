package freshrank.client;

import java.util.Locale;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

/** A host and a port. An IPv6 address keeps its brackets. */
record Target(String host, int port) {
  private static final Pattern FORM = Pattern.compile(
      "(?i)(?:(grpcs?|https?|dns):///?)?(\\[[0-9a-f:.]+\\]|[\\w.-]+):(\\d{1,5})/?");

  /** Takes a target as people paste it. */
  static Target parse(String text, boolean encrypted) {
    Matcher parts = FORM.matcher(text.strip());
    int port = parts.matches() ? Integer.parseInt(parts.group(3)) : 0;
    if (port < 1 || port > 65535) {
      throw new IllegalArgumentException("target \"" + text + "\" is not a host and a port, such as localhost:8001");
    }
    String scheme = parts.group(1) == null ? "" : parts.group(1).toLowerCase(Locale.ROOT);
    if (!encrypted && (scheme.equals("grpcs") || scheme.equals("https"))) {
      throw new IllegalArgumentException("target \"" + text + "\" asks for encryption; call tls() on the builder");
    }
    return new Target(parts.group(2), port);
  }

  @Override
  public String toString() {
    return host + ":" + port;
  }
}
