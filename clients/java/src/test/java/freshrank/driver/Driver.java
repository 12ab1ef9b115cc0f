package freshrank.driver;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.google.gson.FieldNamingPolicy;
import com.google.gson.Gson;
import com.google.gson.GsonBuilder;
import freshrank.client.Catalogue;
import freshrank.client.Client;
import freshrank.client.ClientBuilder;
import freshrank.client.FreshrankException;
import freshrank.client.ModelMetadata;
import freshrank.client.Prediction;
import freshrank.client.Ranking;
import freshrank.client.Recommendation;
import freshrank.client.RequestOptions;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.io.UncheckedIOException;
import java.net.InetAddress;
import java.net.UnknownHostException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;

/**
 * Lets tests/clients use this client: one JSON command a line in, one JSON answer a line out. tests/clients/drivers.py
 * describes the commands. A single call blocks, and calls made together use futures.
 */
public final class Driver {
  private static final Gson GSON =
      new GsonBuilder().setFieldNamingPolicy(FieldNamingPolicy.LOWER_CASE_WITH_UNDERSCORES).create();
  private static final Map<Class<?>, String> KINDS = Map.of(
      FreshrankException.InvalidRequest.class, "invalid", FreshrankException.NotFound.class, "not_found",
      FreshrankException.TooLarge.class, "too_large", FreshrankException.Unauthenticated.class, "unauthenticated",
      FreshrankException.Unavailable.class, "unavailable", FreshrankException.DeadlineExceeded.class, "deadline",
      FreshrankException.ServerFailure.class, "server");

  private record Command(
      String op, String model, Map<String, TextTensor> inputs, Map<String, TextTensor> user,
      Map<String, TextTensor> candidates, String[] outputs, Long version, Long minVersion, Integer priority, String by,
      Integer column, int topK, Double timeoutS, List<Command> calls, String[] targets, Integer connections,
      Integer maxAttempts, boolean monotonic, String token, String ca, String cert, String key, String hostsFile,
      Map<String, String> parameters, String set, String where, Map<String, TextTensor> exclude,
      Map<String, Double> weights) {}

  private Client client;

  private Driver() {}

  public static void main(String[] arguments) {
    Driver driver = new Driver();
    PrintStream answers = new PrintStream(System.out, true, UTF_8);
    new BufferedReader(new InputStreamReader(System.in, UTF_8)).lines()
        .forEach(line -> answers.println(GSON.toJson(driver.answer(GSON.fromJson(line, Command.class)))));
  }

  private Object answer(Command c) {
    try {
      return switch (c.op) {
        case "connect" -> connect(c);
        case "together" -> Map.of(
            "answers", c.calls.stream().map(this::begin).toList().stream().map(CompletableFuture::join).toList());
        case "predict" -> show(client.predict(c.model, TextTensor.read(c.inputs), options(c)));
        case "rank" -> show(
            client.rank(c.model, TextTensor.read(c.user), TextTensor.read(c.candidates), c.topK, options(c)));
        case "recommend" -> recommend(c);
        case "metadata" -> show(client.metadata(c.model));
        case "ready" -> Map.of("ready", c.model == null ? client.isReady() : client.isReady(c.model));
        case "wait" -> Map.of("version", client.waitForVersion(c.model, c.version, timeout(c)));
        default -> throw new IllegalArgumentException("unknown op " + c.op);
      };
    } catch (RuntimeException failure) {
      return show(failure);
    }
  }

  private CompletableFuture<Object> begin(Command c) {
    return c.op.equals("rank")
        ? client.rankAsync(c.model, TextTensor.read(c.user), TextTensor.read(c.candidates), c.topK, options(c))
            .handle((ranking, failure) -> failure == null ? show(ranking) : show(failure))
        : client.predictAsync(c.model, TextTensor.read(c.inputs), options(c))
            .handle((prediction, failure) -> failure == null ? show(prediction) : show(failure));
  }

  private Object recommend(Command c) {
    Catalogue catalogue = Catalogue.of(c.set).excluding(TextTensor.read(c.exclude).get("keys")).where(c.where);
    RequestOptions options = options(c).withRankByWeights(c.weights);
    Recommendation best = client.recommend(c.model, TextTensor.read(c.user), catalogue, c.topK, options);
    return Map.of(
        "outputs", TextTensor.write(best.outputs()), "found", TextTensor.write(Map.of("keys", best.keys())),
        "feature_versions", best.featureVersions());
  }

  private Object connect(Command c) {
    if (client != null) {
      client.close();
    }
    ClientBuilder builder = Client.builder(c.targets).monotonic(c.monotonic);
    builder = c.connections == null ? builder : builder.connections(c.connections);
    builder = c.maxAttempts == null ? builder : builder.maxAttempts(c.maxAttempts);
    builder = c.token == null ? builder : builder.token(c.token);
    builder = c.ca == null ? builder : builder.tls(Path.of(c.ca));
    builder = c.cert == null ? builder : builder.clientCertificate(Path.of(c.cert), Path.of(c.key));
    builder = c.hostsFile == null ? builder : builder.hostLookup(host -> lookUp(Path.of(c.hostsFile), host));
    client = builder.build();
    return Map.of();
  }

  private static InetAddress[] lookUp(Path hosts, String host) throws UnknownHostException {
    Map<?, ?> known;
    try {
      known = GSON.fromJson(Files.readString(hosts), Map.class);
    } catch (IOException problem) {
      throw new UncheckedIOException(problem);
    }
    if (!(known.get(host) instanceof List<?> texts)) {
      throw new UnknownHostException(host);
    }
    List<InetAddress> addresses = new ArrayList<>();
    for (Object text : texts) {
      addresses.add(InetAddress.getByName((String) text));
    }
    return addresses.toArray(InetAddress[]::new);
  }

  private static RequestOptions options(Command c) {
    RequestOptions options = RequestOptions.DEFAULT;
    options = c.timeoutS == null ? options : options.withTimeout(timeout(c));
    options = c.outputs == null ? options : options.withOutputs(c.outputs);
    options = c.version == null ? options : options.withVersion(c.version);
    options = c.minVersion == null ? options : options.withMinVersion(c.minVersion);
    options = c.priority == null ? options : options.withPriority(c.priority);
    options = c.by == null ? options : options.withRankBy(c.by);
    for (var parameter : (c.parameters == null ? Map.<String, String>of() : c.parameters).entrySet()) {
      options = options.withParameter(parameter.getKey(), parameter.getValue());
    }
    return c.column == null ? options : options.withRankByColumn(c.column);
  }

  private static Duration timeout(Command c) {
    return c.timeoutS == null ? Duration.ofSeconds(30) : Duration.ofNanos(Math.round(c.timeoutS * 1e9));
  }

  private static Object show(Prediction result) {
    return Map.of(
        "version", result.version(), "served_by", result.servedBy(), "outputs", TextTensor.write(result.outputs()),
        "feature_versions", result.featureVersions(), "request_id", result.requestId());
  }

  private static Object show(Ranking result) {
    return Map.of(
        "version", result.version(), "served_by", result.servedBy(), "outputs", TextTensor.write(result.outputs()),
        "positions", result.positions(), "feature_versions", result.featureVersions(), "request_id", result.requestId());
  }

  private static Object show(ModelMetadata m) {
    return Map.of(
        "name", m.name(), "versions", m.versions(), "inputs", show(m.inputs()), "outputs", show(m.outputs()),
        "optional_inputs", m.optionalInputs());
  }

  private static Object show(List<ModelMetadata.TensorMetadata> tensors) {
    return tensors.stream().map(t -> Map.of("name", t.name(), "datatype", t.dataType(), "shape", t.shape())).toList();
  }

  private static Object show(Throwable failure) {
    return Map.of("error", KINDS.getOrDefault(failure.getClass(), "other"), "text", failure.toString());
  }
}
