package freshrank.client;

import freshrank.client.FreshrankException.InvalidRequest;
import freshrank.client.FreshrankException.ServerFailure;
import freshrank.client.ModelMetadata.TensorMetadata;
import freshrank.client.wire.Inference.InferParameter;
import freshrank.client.wire.Inference.ModelInferRequest;
import freshrank.client.wire.Inference.ModelInferResponse;
import freshrank.client.wire.Inference.ModelMetadataResponse;
import java.util.Arrays;
import java.util.Collections;
import java.util.HashMap;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;

/** Between the client's types and the wire's messages. */
final class Codec {
  private static final String FEATURE_VERSION = "feature_version.";
  private static final String POSITIONS = "top_k_positions";
  private static final String KEYS = "top_k_keys";

  private Codec() {}

  static ModelInferRequest request(String model, Map<String, Tensor> inputs, RequestOptions options) {
    ModelInferRequest.Builder request = options.template.toBuilder().setModelName(model);
    // The server decodes fastest when the inputs always come in one order.
    new TreeMap<>(inputs).forEach((name, tensor) -> {
      var input = request.addInputsBuilder().setName(name).setDatatype(tensor.dataType().name());
      Arrays.stream(tensor.shape()).forEach(input::addShape);
      request.addRawInputContents(tensor.data());
    });
    return request.build();
  }

  static Map<String, Tensor> rankingInputs(Map<String, Tensor> user, Map<String, Tensor> candidates, int topK) {
    if (topK < 1) {
      throw new InvalidRequest("topK is " + topK + "; it must be at least 1");
    }
    Map<String, Tensor> inputs = new HashMap<>(candidates);
    user.forEach((name, tensor) -> {
      if (inputs.put(name, tensor) != null) {
        throw new InvalidRequest("input \"" + name + "\" is both the user's and the candidates'; give it once");
      }
      long[] shape = tensor.shape();
      if (shape.length > 0 && shape[0] != 1) {
        throw new InvalidRequest(
            "the user's input \"" + name + "\" is " + tensor + "; give it one row, with a shape that begins with 1");
      }
    });
    return inputs;
  }

  static Prediction prediction(ModelInferResponse reply) {
    if (reply.getOutputsCount() != reply.getRawOutputContentsCount()) {
      throw new ServerFailure(
          "the reply has " + reply.getOutputsCount() + " outputs but data for " + reply.getRawOutputContentsCount());
    }
    Map<String, Tensor> outputs = new LinkedHashMap<>();
    for (int i = 0; i < reply.getOutputsCount(); i++) {
      var output = reply.getOutputs(i);
      long[] shape = output.getShapeList().stream().mapToLong(Long::longValue).toArray();
      try {
        outputs.put(
            output.getName(), Tensor.fromWire(dataType(output.getDatatype()), shape, reply.getRawOutputContents(i)));
      } catch (IllegalArgumentException problem) {
        throw new ServerFailure("output \"" + output.getName() + "\": " + problem.getMessage());
      }
    }
    String servedBy = reply.getParametersOrDefault("served_by", InferParameter.getDefaultInstance()).getStringParam();
    Map<String, Long> features = new HashMap<>();
    reply.getParametersMap().forEach((name, value) -> {
      if (name.startsWith(FEATURE_VERSION)) {
        features.put(name.substring(FEATURE_VERSION.length()), value.getInt64Param());
      }
    });
    return new Prediction(version(reply.getModelVersion()), Collections.unmodifiableMap(outputs), servedBy,
        Map.copyOf(features), reply.getId());
  }

  static Ranking ranking(Prediction prediction) {
    Map<String, Tensor> outputs = new LinkedHashMap<>(prediction.outputs());
    Tensor positions = outputs.remove(POSITIONS);
    if (positions == null || positions.dataType() != DataType.INT64) {
      throw new ServerFailure("the reply has no INT64 output \"" + POSITIONS + "\", so the server did not rank");
    }
    List<Integer> places = Arrays.stream(positions.toLongs()).mapToObj(position -> (int) position).toList();
    return new Ranking(prediction.version(), places, Collections.unmodifiableMap(outputs), prediction.servedBy(),
        prediction.featureVersions(), prediction.requestId());
  }

  static Recommendation recommendation(Prediction prediction) {
    Map<String, Tensor> outputs = new LinkedHashMap<>(prediction.outputs());
    Tensor keys = outputs.remove(KEYS);
    if (keys == null) {
      throw new ServerFailure("the reply has no output \"" + KEYS + "\", so the server did not rank a catalogue");
    }
    return new Recommendation(prediction.version(), keys, Collections.unmodifiableMap(outputs), prediction.servedBy(),
        prediction.featureVersions(), prediction.requestId());
  }

  static ModelMetadata metadata(ModelMetadataResponse reply) {
    List<Long> versions = reply.getVersionsList().stream().map(Codec::version).toList();
    List<TensorMetadata> inputs = tensors(reply.getInputsList());
    List<String> optional =
        inputs.stream().map(TensorMetadata::name).filter(name -> reply.containsProperties("optional." + name)).toList();
    return new ModelMetadata(
        reply.getName(), versions, reply.getPlatform(), inputs, tensors(reply.getOutputsList()), optional);
  }

  private static List<TensorMetadata> tensors(List<ModelMetadataResponse.TensorMetadata> tensors) {
    return tensors.stream()
        .map(tensor -> new TensorMetadata(tensor.getName(), dataType(tensor.getDatatype()), tensor.getShapeList()))
        .toList();
  }

  private static DataType dataType(String name) {
    try {
      return DataType.valueOf(name);
    } catch (IllegalArgumentException unknown) {
      throw new ServerFailure("the reply's datatype \"" + name + "\" is unknown");
    }
  }

  private static long version(String text) {
    try {
      return Long.parseLong(text);
    } catch (NumberFormatException malformed) {
      throw new ServerFailure("the reply's version \"" + text + "\" is not a whole number");
    }
  }
}
