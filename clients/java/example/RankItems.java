import freshrank.client.Client;
import freshrank.client.Ranking;
import freshrank.client.Tensor;
import java.util.Map;

/** Ranks five items for one user. The arguments are the replicas, such as localhost:8001. */
public class RankItems {
  public static void main(String[] targets) {
    try (Client client = Client.builder(targets).monotonic(true).build()) {
      long[] items = {4, 3, 2, 1, 0};
      Map<String, Tensor> user = Map.of("user_id", Tensor.of(new long[] {2}));
      Map<String, Tensor> candidates = Map.of("item_id", Tensor.of(items));
      Ranking best = client.rank("ranker", user, candidates, 3);
      float[] scores = best.output("score").toFloats();
      for (int i = 0; i < scores.length; i++) {
        long item = items[best.positions().get(i)];
        System.out.println("item " + item + " scores " + scores[i] + " in version " + best.version());
      }
    }
  }
}
