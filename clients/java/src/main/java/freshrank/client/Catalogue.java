package freshrank.client;

import java.util.Map;

/** Which of the items that the server holds may be recommended. It is immutable: each method returns a changed copy. */
public final class Catalogue {
  final String key;
  final Map<String, Tensor> inputs;
  final String filter;

  private Catalogue(String key, Map<String, Tensor> inputs, String filter) {
    this.key = key;
    this.inputs = inputs;
    this.filter = filter;
  }

  /** Every item of the feature set with this key, such as {@code "item_id"}. */
  public static Catalogue of(String key) {
    return new Catalogue(key, Map.of(), "");
  }

  /** Leaves out these keys, such as those that the user has seen. */
  public Catalogue excluding(Tensor keys) {
    return new Catalogue(key, Map.of("candidates_exclude", keys), filter);
  }

  /** Keeps the items whose stored columns match a JSON object, such as {@code {"in_stock": 1, "genre": [3, 7]}}. */
  public Catalogue where(String json) {
    return new Catalogue(key, inputs, json);
  }
}
