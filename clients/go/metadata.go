package freshrank

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"freshrank.invalid/freshrank/internal/wire"
	"google.golang.org/protobuf/proto"
)

const firstPoll, longestPoll = time.Millisecond, 50 * time.Millisecond

// ModelMetadata describes the newest version of a model on the replica that answered.
type ModelMetadata struct {
	Name string
	// Versions are those that can be asked for, oldest first.
	Versions        []int64
	Platform        string
	Inputs, Outputs []TensorMetadata
	// OptionalInputs may be left out, since the server holds features.
	OptionalInputs []string
}

// TensorMetadata describes an input or an output.
type TensorMetadata struct {
	Name     string
	Datatype string
	// Shape has -1 where any size will do.
	Shape []int64
}

// Metadata returns a model's inputs, outputs and versions.
func (c *Client) Metadata(ctx context.Context, model string) (*ModelMetadata, error) {
	return c.metadata(ctx, model, c.config.MaxAttempts)
}

// ServerReady reports whether the next replica in turn takes requests. One that cannot be reached does not.
func (c *Client) ServerReady(ctx context.Context) (bool, error) {
	return c.ready(ctx, "ServerReady", &wire.ServerReadyRequest{}, &wire.ServerReadyResponse{})
}

// ModelReady is like [Client.ServerReady], for one model.
func (c *Client) ModelReady(ctx context.Context, model string) (bool, error) {
	if err := checkName(model); err != nil {
		return false, err
	}
	return c.ready(ctx, "ModelReady", &wire.ModelReadyRequest{Name: model}, &wire.ModelReadyResponse{})
}

// WaitForVersion waits until some replica serves version or a later one, and returns its newest.
// The servers need not be up yet.
func (c *Client) WaitForVersion(ctx context.Context, model string, version int64) (int64, error) {
	ctx, cancel := c.bounded(ctx)
	defer cancel()
	seen := "no replica has answered"
	for wait := firstPoll; ; wait = min(wait*5/4, longestPoll) {
		metadata, err := c.metadata(ctx, model, 1)
		switch {
		case err == nil:
			newest := slices.Max(append(metadata.Versions, 0))
			if newest >= version {
				if metadata.Platform != "route" { // whose versions are those of several models
					c.saw(model, "", newest)
				}
				return newest, nil
			}
			seen = fmt.Sprintf("it serves version %d", newest)
		case errors.Is(err, ErrNotFound), errors.Is(err, ErrUnavailable):
			seen = err.Error()
		case !errors.Is(err, context.DeadlineExceeded):
			return 0, err
		}
		if !pause(ctx, wait) {
			return 0, failure(ctx.Err(), "model %q did not reach version %d: %s", model, version, seen)
		}
	}
}

type readiness interface {
	proto.Message
	GetReady() bool
}

func (c *Client) ready(ctx context.Context, method string, request proto.Message, reply readiness) (bool, error) {
	err := c.call(ctx, method, request, reply, 1)
	if errors.Is(err, ErrUnavailable) || errors.Is(err, context.DeadlineExceeded) {
		return false, nil
	}
	return reply.GetReady(), err
}

func (c *Client) metadata(ctx context.Context, model string, attempts int) (*ModelMetadata, error) {
	if err := checkName(model); err != nil {
		return nil, err
	}
	var reply wire.ModelMetadataResponse
	if err := c.call(ctx, "ModelMetadata", &wire.ModelMetadataRequest{Name: model}, &reply, attempts); err != nil {
		return nil, err
	}
	metadata := &ModelMetadata{
		Name: reply.Name, Platform: reply.Platform, Inputs: describe(reply.Inputs), Outputs: describe(reply.Outputs),
	}
	for _, input := range reply.Inputs {
		if _, optional := reply.Properties["optional."+input.Name]; optional {
			metadata.OptionalInputs = append(metadata.OptionalInputs, input.Name)
		}
	}
	for _, text := range reply.Versions {
		version, err := parseVersion(text)
		if err != nil {
			return nil, err
		}
		metadata.Versions = append(metadata.Versions, version)
	}
	return metadata, nil
}

func describe(tensors []*wire.ModelMetadataResponse_TensorMetadata) []TensorMetadata {
	described := make([]TensorMetadata, len(tensors))
	for i, tensor := range tensors {
		described[i] = TensorMetadata{tensor.Name, tensor.Datatype, tensor.Shape}
	}
	return described
}
