package freshrank

import (
	"context"
	"encoding/json"
	"slices"
)

const (
	keysOutput   = "top_k_keys"
	excludeInput = "candidates_exclude"
)

// Catalogue says which of the items that the server holds may be recommended.
type Catalogue struct {
	// Key names the feature set, such as "item_id".
	Key string
	// Exclude holds keys to leave out, such as those that the user has seen. It may be nil.
	Exclude *Tensor
	// Where has, for some stored columns, a value, a slice of values, or a map with "min" and "max".
	Where map[string]any
}

// Recommendation holds the best items of a catalogue, best first. Row i of each output belongs to key i.
type Recommendation struct {
	Prediction
	Keys Tensor
}

// Recommend ranks every item of a catalogue for one user, and returns the best topK, or all if there are fewer.
// Each of the user's tensors has one row.
func (c *Client) Recommend(
	ctx context.Context, model string, user Tensors, catalogue Catalogue, topK int, options ...CallOption,
) (*Recommendation, error) {
	excluded := Tensors{}
	if catalogue.Exclude != nil {
		excluded[excludeInput] = *catalogue.Exclude
	}
	inputs, err := rankingInputs(user, excluded, topK)
	if err != nil {
		return nil, err
	}
	options = append(slices.Clip(options), withInteger("top_k", int64(topK)), WithParameter("candidates", catalogue.Key))
	if len(catalogue.Where) > 0 {
		filter, err := json.Marshal(catalogue.Where)
		if err != nil {
			return nil, failure(ErrInvalidRequest, "the catalogue's Where cannot be sent: %v", err)
		}
		options = append(options, WithParameter("candidates_filter", string(filter)))
	}
	prediction, err := c.Predict(ctx, model, inputs, options...)
	if err != nil {
		return nil, err
	}
	keys, ranked := prediction.Outputs[keysOutput]
	if !ranked {
		return nil, failure(ErrServer, "the reply has no output %q, so the server did not rank a catalogue", keysOutput)
	}
	delete(prediction.Outputs, keysOutput)
	return &Recommendation{Prediction: *prediction, Keys: keys}, nil
}

// RankByWeights orders by a blend of outputs, with these weights in place of the model's own for the same outputs.
// The blended score is returned as the output top_k_scores.
func RankByWeights(weights map[string]float64) CallOption {
	text, err := json.Marshal(weights)
	if err != nil { // a weight is not finite, and the server's refusal will quote this
		return WithParameter("top_k_weights", err.Error())
	}
	return WithParameter("top_k_weights", string(text))
}
