package freshrank

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"
)

const (
	service      = "/inference.GRPCInferenceService/"
	firstPause   = 10 * time.Millisecond
	longestPause = time.Second
)

// call sends a request up to attempts times, while the answer is UNAVAILABLE and the deadline leaves room.
func (c *Client) call(ctx context.Context, method string, request, reply proto.Message, attempts int) error {
	ctx, cancel := c.bounded(ctx)
	defer cancel()
	if c.config.Token != "" {
		ctx = metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+c.config.Token)
	}
	deadline, _ := ctx.Deadline()
	var tried []*replica
	for attempt := 1; ; attempt++ {
		r, connection, err := c.pool.borrow(ctx, tried)
		if err == nil {
			tried = append(tried, r)
			if err = connection.Invoke(ctx, service+method, request, reply); err != nil {
				err = fromStatus(ctx, r.address, err)
			}
			if errors.Is(err, ErrUnavailable) || errors.Is(err, context.DeadlineExceeded) {
				c.pool.avoid(r)
			}
			r.calls.Done()
		}
		if !errors.Is(err, ErrUnavailable) {
			return err
		}
		c.pool.doubt()
		wait := pauseAfter(attempt)
		if attempt >= attempts || time.Until(deadline) <= wait {
			return err
		}
		if !pause(ctx, wait) {
			return failure(ctx.Err(), "before a retry of: %v", err)
		}
	}
}

func (c *Client) bounded(ctx context.Context) (context.Context, context.CancelFunc) {
	if _, has := ctx.Deadline(); has {
		return ctx, func() {}
	}
	return context.WithTimeout(ctx, c.config.Timeout)
}

// pauseAfter doubles with each attempt, and is random in its upper half so that callers do not return together.
func pauseAfter(attempt int) time.Duration {
	ceiling := min(firstPause<<min(attempt-1, 16), longestPause)
	return ceiling/2 + rand.N(ceiling/2)
}

// pause reports whether the whole time passed before the context ended.
func pause(ctx context.Context, duration time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(duration):
		return true
	}
}
