package freshrank.client;

import static java.util.concurrent.TimeUnit.SECONDS;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import com.google.protobuf.ByteString;
import freshrank.client.wire.GRPCInferenceServiceGrpc.GRPCInferenceServiceImplBase;
import freshrank.client.wire.Inference.ModelInferRequest;
import freshrank.client.wire.Inference.ModelInferResponse;
import io.grpc.Server;
import io.grpc.netty.shaded.io.grpc.netty.NettyServerBuilder;
import io.grpc.stub.ServerCallStreamObserver;
import io.grpc.stub.StreamObserver;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.List;
import java.util.LongSummaryStatistics;
import java.util.Map;
import java.util.concurrent.CountDownLatch;
import java.util.stream.LongStream;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** What is particular to Java. tests/clients holds what all clients share. */
class ClientTest {
  @Test
  void bytesThatAreNotTextSurvive() {
    byte[][] values = {{}, {0, -1, -2}};
    Tensor sent = Tensor.of(values);
    assertArrayEquals(values, Tensor.fromWire(DataType.BYTES, sent.shape(), sent.data()).toBytes());
  }

  @Test
  void valuesThatDoNotFitAreRefused() {
    assertThrows(IllegalArgumentException.class, () -> Tensor.of(new long[3], 2, 2));
    assertThrows(IllegalArgumentException.class, () -> Tensor.of(new long[1], -1, -1));
    assertThrows(IllegalArgumentException.class, () -> Tensor.of(new long[0], 1L << 32, 1L << 32));
    assertThrows(IllegalArgumentException.class, () -> Tensor.ofIntegers(DataType.INT8, new long[] {128}));
    assertThrows(IllegalArgumentException.class, () -> Tensor.ofIntegers(DataType.UINT32, new long[] {-1}));
    assertThrows(IllegalStateException.class, () -> Tensor.of(new long[1]).toFloats());
  }

  @Test
  void stringsThatRunPastTheirDataAreRefused() {
    for (byte[] data : new byte[][] {{}, {1, 0}, {2, 0, 0, 0, 7}, {-1, -1, -1, -1}, {0, 0, 0, 0, 7}}) {
      ByteString bytes = ByteString.copyFrom(data);
      assertThrows(IllegalArgumentException.class, () -> Tensor.fromWire(DataType.BYTES, new long[] {1}, bytes));
    }
  }

  @Test
  void targetsAreTakenAsPeoplePasteThem() {
    for (String text : List.of("ranker:8001", " ranker:8001\r\n", "GRPC://ranker:8001/", "dns:///ranker:8001")) {
      assertEquals(new Target("ranker", 8001), Target.parse(text, false));
    }
    assertEquals(new Target("[::1]", 1), Target.parse("[::1]:1", false));
    for (String text : List.of("", "ranker", ":8001", "ranker:0", "ranker:70000", "a:1,b:2", "https://ranker:8001")) {
      assertThrows(IllegalArgumentException.class, () -> Target.parse(text, false), text);
    }
  }

  @Test
  void badSettingsFailBeforeAnythingConnects(@TempDir Path folder) throws Exception {
    ClientBuilder builder = Client.builder("ranker:8001").hostLookup(host -> new InetAddress[0]);
    assertThrows(IllegalArgumentException.class, Client::builder);
    assertThrows(IllegalArgumentException.class, () -> builder.connections(65));
    assertThrows(IllegalArgumentException.class, () -> builder.maxAttempts(0));
    assertThrows(IllegalArgumentException.class, () -> builder.timeout(Duration.ZERO));
    assertThrows(IllegalArgumentException.class, () -> builder.token("two\nlines"));
    Path notes = Files.writeString(folder.resolve("ca.pem"), "not a certificate");
    assertThrows(IllegalArgumentException.class, () -> builder.tls(notes).build());
  }

  @Test
  void pausesVaryAndStayBounded() {
    LongSummaryStatistics pauses = LongStream.generate(() -> Caller.pauseAfter(100)).limit(100).summaryStatistics();
    assertTrue(500_000_000 <= pauses.getMin() && pauses.getMin() < pauses.getMax() && pauses.getMax() < 1_000_000_000);
    assertTrue(Caller.pauseAfter(1) < 10_000_000);
  }

  @Test
  void cancellingTheFutureCancelsTheCallAndAClosedClientRefuses() throws Exception {
    CountDownLatch arrived = new CountDownLatch(1);
    CountDownLatch cancelled = new CountDownLatch(1);
    GRPCInferenceServiceImplBase silent = new GRPCInferenceServiceImplBase() {
      @Override
      public void modelInfer(ModelInferRequest request, StreamObserver<ModelInferResponse> reply) {
        ((ServerCallStreamObserver<ModelInferResponse>) reply).setOnCancelHandler(cancelled::countDown);
        arrived.countDown();
      }
    };
    Server server = NettyServerBuilder.forAddress(new InetSocketAddress("127.0.0.1", 0)).addService(silent).build();
    Client client = Client.builder("127.0.0.1:" + server.start().getPort()).timeout(Duration.ofHours(1)).build();
    try {
      var future = client.predictAsync("ranker", Map.of(), RequestOptions.DEFAULT);
      assertTrue(arrived.await(60, SECONDS));
      future.cancel(true);
      assertTrue(cancelled.await(60, SECONDS));
    } finally {
      client.close();
      server.shutdownNow();
    }
    assertThrows(IllegalStateException.class, () -> client.predict("ranker", Map.of()));
  }
}
