package freshrank

import (
	"strconv"

	"freshrank.invalid/freshrank/internal/wire"
)

// CallOption changes one call of [Client.Predict] or [Client.Rank].
type CallOption struct {
	apply func(*wire.ModelInferRequest)
}

// WithOutputs chooses the outputs to return. The default is all.
func WithOutputs(names ...string) CallOption {
	return CallOption{func(request *wire.ModelInferRequest) {
		for _, name := range names {
			request.Outputs = append(request.Outputs, &wire.ModelInferRequest_InferRequestedOutputTensor{Name: name})
		}
	}}
}

// WithVersion asks for exactly this version, even if a monotonic client has seen a later one.
// The default is the newest.
func WithVersion(version int64) CallOption {
	return CallOption{func(request *wire.ModelInferRequest) { request.ModelVersion = strconv.FormatInt(version, 10) }}
}

// WithMinVersion asks for this version or a later one. A replica that is behind refuses, and another is tried.
func WithMinVersion(version int64) CallOption { return withInteger("min_version", version) }

// WithPriority orders the request among those that wait; 1 is the highest.
func WithPriority(priority int) CallOption { return withInteger("priority", int64(priority)) }

// RankBy names the output whose values order the candidates. The default is the first of floats.
func RankBy(output string) CallOption { return WithParameter("top_k_output", output) }

// RankByColumn chooses the column, counted from 0, where that output has several for each candidate.
func RankByColumn(column int) CallOption { return withInteger("top_k_column", int64(column)) }

// WithParameter sends a request parameter, such as the one that a route's split_by names.
func WithParameter(name, value string) CallOption {
	return CallOption{func(request *wire.ModelInferRequest) {
		request.Parameters[name] = &wire.InferParameter{
			ParameterChoice: &wire.InferParameter_StringParam{StringParam: value},
		}
	}}
}

func withInteger(name string, value int64) CallOption {
	return CallOption{func(request *wire.ModelInferRequest) {
		request.Parameters[name] = &wire.InferParameter{
			ParameterChoice: &wire.InferParameter_Int64Param{Int64Param: value},
		}
	}}
}
