package freshrank

import (
	"math"
	"net/url"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"
)

// A restarted replica is found again within MaxDelay; gRPC's own default grows to two minutes.
var reconnection = grpc.ConnectParams{
	Backoff:           backoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: 2 * time.Second},
	MinConnectTimeout: 10 * time.Second,
}

// A connection that stays silent while calls are open is pinged. Triton hangs up on the fourth ping that it gets with
// no reply between, so the interval is at least the client's timeout.
const shortestPing, pingTimeout = 30 * time.Second, 10 * time.Second

// replica is one address of a target. The pool's lock guards turn and avoidUntil.
type replica struct {
	target, address string
	connections     []*grpc.ClientConn
	turn            int
	avoidUntil      time.Time
	calls           sync.WaitGroup
}

func dialReplica(config Config, target, address string) (*replica, error) {
	security := insecure.NewCredentials()
	if config.TLS != nil {
		security = credentials.NewTLS(config.TLS)
	}
	options := []grpc.DialOption{
		grpc.WithTransportCredentials(security),
		grpc.WithConnectParams(reconnection),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: max(shortestPing, config.Timeout), Timeout: pingTimeout}),
		grpc.WithNoProxy(),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)),
	}
	if config.TLS == nil || config.TLS.ServerName == "" {
		// The certificate names the target, not the address that it resolved to.
		options = append(options, grpc.WithAuthority(target))
	}
	r := &replica{target: target, address: address}
	for range config.Connections {
		connection, err := grpc.NewClient("passthrough:///"+url.PathEscape(address), options...)
		if err != nil {
			r.close()
			return nil, err
		}
		connection.Connect()
		r.connections = append(r.connections, connection)
	}
	return r, nil
}

// nextReady returns the next open connection in turn, or else whether one is being opened. It wakes idle ones.
func (r *replica) nextReady() (ready *grpc.ClientConn, opening bool) {
	for range r.connections {
		r.turn = (r.turn + 1) % len(r.connections)
		switch connection := r.connections[r.turn]; connection.GetState() {
		case connectivity.Ready:
			return connection, false
		case connectivity.Idle:
			connection.Connect()
			opening = true
		case connectivity.Connecting:
			opening = true
		}
	}
	return nil, opening
}

func (r *replica) isReady() bool {
	return slices.ContainsFunc(r.connections, func(c *grpc.ClientConn) bool { return c.GetState() == connectivity.Ready })
}

// close waits for the calls in flight. The replica must have left the pool, so that no more begin.
func (r *replica) close() {
	r.calls.Wait()
	for _, connection := range r.connections {
		_ = connection.Close() // fails only when called twice
	}
}
