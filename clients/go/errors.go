package freshrank

import (
	"context"
	"errors"
	"fmt"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// The kinds of failure, for use with [errors.Is]. A call whose context ends fails with
// [context.DeadlineExceeded] or [context.Canceled], as does one that the server drops for its deadline.
var (
	// ErrInvalidRequest means that the request is wrong, and sending it again will not help.
	ErrInvalidRequest = errors.New("invalid request")
	// ErrNotFound means no such model, or no such version among those retained.
	ErrNotFound = errors.New("not found")
	// ErrTooLarge means that the request is over one of the server's limits.
	ErrTooLarge = errors.New("too large")
	// ErrUnauthenticated means that the token is missing or wrong.
	ErrUnauthenticated = errors.New("unauthenticated")
	// ErrUnavailable means that every attempt met a replica that was unreachable, not ready, overloaded or behind.
	ErrUnavailable = errors.New("unavailable")
	// ErrServer means that the server failed, or its reply cannot be read.
	ErrServer = errors.New("server error")
	// ErrClosed means that the client was closed.
	ErrClosed = errors.New("the client is closed")
)

var kindOfStatus = map[codes.Code]error{
	codes.InvalidArgument:   ErrInvalidRequest,
	codes.NotFound:          ErrNotFound,
	codes.ResourceExhausted: ErrTooLarge,
	codes.Unauthenticated:   ErrUnauthenticated,
	codes.PermissionDenied:  ErrUnauthenticated,
	codes.Unavailable:       ErrUnavailable,
	codes.DeadlineExceeded:  context.DeadlineExceeded,
}

func failure(kind error, format string, values ...any) error {
	return fmt.Errorf("freshrank: %w: %s", kind, fmt.Sprintf(format, values...))
}

func fromStatus(ctx context.Context, address string, err error) error {
	reason := status.Convert(err)
	kind, known := kindOfStatus[reason.Code()]
	switch {
	case known:
		return failure(kind, "%s: %s", address, reason.Message())
	case reason.Code() == codes.Canceled && ctx.Err() != nil:
		return failure(ctx.Err(), "%s had not answered", address)
	case reason.Code() == codes.Canceled:
		// A gRPC server that is stopping cancels the calls that have arrived but not yet reached a handler.
		return failure(ErrUnavailable, "%s dropped the call: %s", address, reason.Message())
	default:
		return failure(ErrServer, "%s: %s: %s", address, reason.Code(), reason.Message())
	}
}
