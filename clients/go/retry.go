package freshrank

import (
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
)

const (
	service      = "/inference.GRPCInferenceService/"
	firstPause   = 10 * time.Millisecond
	longestPause = time.Second
	never        = time.Duration(math.MaxInt64)
)

// call sends a request up to attempts times, while the answer is UNAVAILABLE and the deadline and budget allow.
func (c *Client) call(ctx context.Context, method string, request, reply proto.Message, attempts int) error {
	ctx, cancel := c.bounded(ctx)
	defer cancel()
	if c.config.Token != "" {
		ctx = metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+c.config.Token)
	}
	deadline, _ := ctx.Deadline()
	var tried []*replica
	for attempt, backoffs := 1, 0; ; attempt++ {
		var trailers metadata.MD
		overloaded := false
		r, connection, err := c.pool.borrow(ctx, tried)
		if err == nil {
			tried = append(tried, r)
			if err = connection.Invoke(ctx, service+method, request, reply, grpc.Trailer(&trailers)); err != nil {
				overloaded = mayBeOverload(err, connection)
				err = fromStatus(ctx, r.address, err)
			}
			if errors.Is(err, ErrUnavailable) || errors.Is(err, context.DeadlineExceeded) {
				c.pool.avoid(r)
			}
			r.calls.Done()
		}
		if err == nil {
			c.budget.recordSuccess()
		}
		if !errors.Is(err, ErrUnavailable) {
			return err
		}
		c.pool.doubt()
		hasHealthyReplica := c.pool.hasHealthyReplica(tried)
		allowed := attempts > 1 && (!overloaded || hasHealthyReplica || c.budget.recordFailure())
		backoffs++
		wait := pauseAfter(backoffs)
		if asked := trailers.Get("grpc-retry-pushback-ms"); len(asked) > 0 {
			// A pushback speaks for one replica, unless it forbids any retry.
			if delay := pushback(asked[0]); delay == never || !hasHealthyReplica {
				wait, backoffs = delay, 0
			}
		}
		if !allowed || attempt >= attempts || time.Until(deadline) <= wait {
			return err
		}
		if !pause(ctx, wait) {
			return failure(ctx.Err(), "before a retry of: %v", err)
		}
	}
}

// mayBeOverload is false for a call that reached no handler, and for one that a replica refused for being behind or
// still loading.
func mayBeOverload(err error, connection *grpc.ClientConn) bool {
	reason := status.Convert(err)
	return reason.Code() == codes.Unavailable && connection.GetState() == connectivity.Ready &&
		!strings.Contains(reason.Message(), "below min_version") && !strings.Contains(reason.Message(), "is not ready:")
}

// pushback is how long the server asked the client to wait. A negative or malformed value forbids a retry.
func pushback(milliseconds string) time.Duration {
	count, err := strconv.ParseUint(milliseconds, 10, 31)
	if err != nil {
		return never
	}
	return time.Duration(count) * time.Millisecond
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
