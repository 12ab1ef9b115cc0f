package freshrank

import (
	"context"
	"maps"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"freshrank.invalid/freshrank/internal/wire"
)

const positionsOutput = "top_k_positions"

// Prediction is a model's answer.
type Prediction struct {
	// Version is the one version that computed all of it.
	Version int64
	Outputs Tensors
	// ServedBy is the model that a route chose, and is empty if the call named a model.
	ServedBy string
	// FeatureVersions has, by key, the version of each feature set that inputs were filled from.
	FeatureVersions map[string]int64
	// RequestID names the request in the prediction log, and is empty if the model has none.
	RequestID string
}

// Ranking holds the best candidates, best first. Row i of each output belongs to the candidate at Positions[i].
type Ranking struct {
	Prediction
	// Positions counts from 0 among the candidates that were sent.
	Positions []int
}

// Predict scores one request. An input with one row beside longer ones stands for every row.
func (c *Client) Predict(
	ctx context.Context, model string, inputs Tensors, options ...CallOption,
) (*Prediction, error) {
	request, err := encodeRequest(model, inputs, options)
	if err != nil {
		return nil, err
	}
	c.setFloors(request)
	var reply wire.ModelInferResponse
	if err := c.call(ctx, "ModelInfer", request, &reply, c.config.MaxAttempts); err != nil {
		return nil, err
	}
	prediction, err := decodeReply(&reply)
	if err != nil {
		return nil, err
	}
	c.saw(model, prediction.ServedBy, prediction.Version)
	return prediction, nil
}

// Rank scores one user's candidates and returns the best topK, or all if there are fewer.
// Each of the user's tensors has one row, and each of the candidates' has one row for each candidate.
func (c *Client) Rank(
	ctx context.Context, model string, user, candidates Tensors, topK int, options ...CallOption,
) (*Ranking, error) {
	inputs, err := rankingInputs(user, candidates, topK)
	if err != nil {
		return nil, err
	}
	prediction, err := c.Predict(ctx, model, inputs, append(slices.Clip(options), withInteger("top_k", int64(topK)))...)
	if err != nil {
		return nil, err
	}
	positions, err := Values[int64](prediction.Outputs[positionsOutput])
	if err != nil {
		return nil, failure(ErrServer, "the reply has no INT64 output %q, so the server did not rank", positionsOutput)
	}
	delete(prediction.Outputs, positionsOutput)
	ranking := &Ranking{Prediction: *prediction, Positions: make([]int, len(positions))}
	for i, position := range positions {
		ranking.Positions[i] = int(position)
	}
	return ranking, nil
}

func rankingInputs(user, candidates Tensors, topK int) (Tensors, error) {
	if topK < 1 {
		return nil, failure(ErrInvalidRequest, "topK is %d; it must be at least 1", topK)
	}
	inputs := make(Tensors, len(user)+len(candidates))
	maps.Copy(inputs, candidates)
	for name, tensor := range user {
		if _, twice := inputs[name]; twice {
			return nil, failure(ErrInvalidRequest, "input %q is both the user's and the candidates'; give it once", name)
		}
		if len(tensor.shape) > 0 && tensor.shape[0] != 1 {
			return nil, failure(ErrInvalidRequest, "the user's input %q has shape %v; give it one row, as in %v",
				name, tensor.shape, append([]int64{1}, tensor.shape...))
		}
		inputs[name] = tensor
	}
	return inputs, nil
}

func encodeRequest(model string, inputs Tensors, options []CallOption) (*wire.ModelInferRequest, error) {
	if err := checkName(model); err != nil {
		return nil, err
	}
	request := &wire.ModelInferRequest{ModelName: model, Parameters: map[string]*wire.InferParameter{}}
	// The server decodes fastest when the inputs always come in one order.
	for _, name := range slices.Sorted(maps.Keys(inputs)) {
		tensor := inputs[name]
		if !utf8.ValidString(name) {
			return nil, failure(ErrInvalidRequest, "the input's name %q is not UTF-8", name)
		}
		if err := tensor.checkShape(); err != nil {
			return nil, failure(ErrInvalidRequest, "input %q: %v", name, err)
		}
		request.Inputs = append(request.Inputs,
			&wire.ModelInferRequest_InferInputTensor{Name: name, Datatype: tensor.datatype, Shape: tensor.shape})
		request.RawInputContents = append(request.RawInputContents, tensor.data)
	}
	for _, option := range options {
		if option.apply != nil {
			option.apply(request)
		}
	}
	return request, nil
}

// checkName catches what gRPC would report as an internal error.
func checkName(model string) error {
	if !utf8.ValidString(model) {
		return failure(ErrInvalidRequest, "the model's name %q is not UTF-8", model)
	}
	return nil
}

func decodeReply(reply *wire.ModelInferResponse) (*Prediction, error) {
	version, err := parseVersion(reply.ModelVersion)
	if err != nil {
		return nil, err
	}
	if len(reply.Outputs) != len(reply.RawOutputContents) {
		return nil, failure(ErrServer, "the reply has %d outputs but data for %d",
			len(reply.Outputs), len(reply.RawOutputContents))
	}
	outputs := make(Tensors, len(reply.Outputs))
	for i, output := range reply.Outputs {
		outputs[output.Name], err = tensorFromWire(output.Datatype, output.Shape, reply.RawOutputContents[i])
		if err != nil {
			return nil, failure(ErrServer, "output %q: %v", output.Name, err)
		}
	}
	prediction := &Prediction{Version: version, Outputs: outputs, ServedBy: reply.Parameters["served_by"].GetStringParam()}
	prediction.RequestID = reply.Id
	for name, value := range reply.Parameters {
		if key, found := strings.CutPrefix(name, "feature_version."); found {
			if prediction.FeatureVersions == nil {
				prediction.FeatureVersions = map[string]int64{}
			}
			prediction.FeatureVersions[key] = value.GetInt64Param()
		}
	}
	return prediction, nil
}

func parseVersion(text string) (int64, error) {
	version, err := strconv.ParseInt(text, 10, 64)
	if err != nil {
		return 0, failure(ErrServer, "the reply's version %q is not a whole number", text)
	}
	return version, nil
}
