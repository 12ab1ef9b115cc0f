package freshrank

import (
	"context"
	"math"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc"
)

const (
	lookupEvery   = 30 * time.Second
	lookupAtMost  = time.Second // however often calls fail
	lookupTimeout = 10 * time.Second
	openingPoll   = 2 * time.Millisecond
	// A replica that is behind holds each call for a while before it refuses, so the next calls go elsewhere.
	avoidFor = 500 * time.Millisecond
)

// pool follows the targets' addresses and chooses a connection for each attempt.
//
// gRPC's own balancer is not used for two reasons. It cannot send a retry to another replica than the one that
// refused, and it looks a name up again only when a connection breaks, so it never finds a replica that was added.
type pool struct {
	config  Config
	doubts  map[string]chan struct{} // by name: a call failed, so look it up again soon
	stop    context.CancelFunc
	workers sync.WaitGroup

	mutex       sync.Mutex
	replicas    []*replica
	turn        int
	unresolved  int // names whose first lookup has not ended
	lookupError error
	closed      bool
}

func newPool(config Config) (*pool, error) {
	ctx, stop := context.WithCancel(context.Background())
	p := &pool{config: config, doubts: map[string]chan struct{}{}, stop: stop, turn: rand.IntN(1 << 16)}
	for _, target := range config.Targets {
		if _, err := netip.ParseAddrPort(target); err != nil {
			p.doubts[target] = make(chan struct{}, 1)
		} else if err := p.setAddresses(target, []string{target}); err != nil {
			p.close()
			return nil, err
		}
	}
	p.unresolved = len(p.doubts)
	p.workers.Add(len(p.doubts))
	for target := range p.doubts {
		go p.follow(ctx, target)
	}
	return p, nil
}

// borrow chooses an open connection, by preference on a replica that has failed neither this call nor a recent one.
// The caller ends the loan with calls.Done on the replica.
func (p *pool) borrow(ctx context.Context, tried []*replica) (*replica, *grpc.ClientConn, error) {
	for {
		if r, connection, err := p.choose(tried); r != nil || err != nil {
			return r, connection, err
		}
		if !pause(ctx, openingPoll) {
			return nil, nil, failure(ctx.Err(), "no connection to %v had opened", p.config.Targets)
		}
	}
}

// choose returns nothing while it is worth waiting for a lookup or a connection.
func (p *pool) choose(tried []*replica) (*replica, *grpc.ClientConn, error) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	if p.closed {
		return nil, nil, failure(ErrClosed, "make another with NewClient")
	}
	var best *replica
	var bestConnection *grpc.ClientConn
	bestCost, waiting, turn, now := math.MaxInt, p.unresolved > 0, p.turn, time.Now()
	for step := 1; step <= len(p.replicas) && bestCost > 0; step++ {
		r := p.replicas[(p.turn+step)%len(p.replicas)]
		cost := 2 * (lastIndex(tried, r) + 1)
		if now.Before(r.avoidUntil) {
			cost++
		}
		if cost < bestCost {
			connection, opening := r.nextReady()
			waiting = waiting || opening
			if connection != nil {
				best, bestConnection, bestCost, turn = r, connection, cost, p.turn+step
			}
		}
	}
	if best == nil {
		if waiting {
			return nil, nil, nil
		}
		if len(p.replicas) == 0 {
			return nil, nil, failure(ErrUnavailable, "%v has no address: %v", p.config.Targets, p.lookupError)
		}
		// A call on a broken connection fails at once, and says what broke it.
		turn++
		best = p.replicas[turn%len(p.replicas)]
		bestConnection = best.connections[0]
	}
	p.turn = turn % len(p.replicas)
	best.calls.Add(1)
	return best, bestConnection, nil
}

// hasHealthyReplica reports whether an open connection leads to one that has failed neither this call nor a recent one.
func (p *pool) hasHealthyReplica(tried []*replica) bool {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	return slices.ContainsFunc(p.replicas, func(r *replica) bool {
		return !slices.Contains(tried, r) && !time.Now().Before(r.avoidUntil) && r.isReady()
	})
}

func (p *pool) avoid(r *replica) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	r.avoidUntil = time.Now().Add(avoidFor)
}

// doubt asks for every name to be looked up again soon.
func (p *pool) doubt() {
	for _, doubts := range p.doubts {
		select {
		case doubts <- struct{}{}:
		default:
		}
	}
}

func (p *pool) follow(ctx context.Context, target string) {
	defer p.workers.Done()
	for first := true; ctx.Err() == nil; first = false {
		err := p.lookUp(ctx, target)
		p.mutex.Lock()
		if first {
			p.unresolved--
		}
		p.lookupError = err
		p.mutex.Unlock()
		pause(ctx, lookupAtMost)
		select {
		case <-ctx.Done():
		case <-p.doubts[target]:
		case <-time.After(lookupEvery - lookupAtMost):
		}
	}
}

// lookUp keeps the known addresses when it finds none: the replicas may well outlive a resolver's failure.
func (p *pool) lookUp(ctx context.Context, target string) error {
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	host, port, _ := net.SplitHostPort(target)
	hosts, err := p.config.LookupHost(ctx, host)
	if err != nil || len(hosts) == 0 {
		return err
	}
	addresses := make([]string, len(hosts))
	for i, found := range hosts {
		addresses[i] = net.JoinHostPort(found, port)
	}
	return p.setAddresses(target, addresses)
}

func (p *pool) setAddresses(target string, addresses []string) error {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	p.retire(func(r *replica) bool { return r.target == target && !slices.Contains(addresses, r.address) })
	for _, address := range addresses {
		known := func(r *replica) bool { return r.target == target && r.address == address }
		if !p.closed && !slices.ContainsFunc(p.replicas, known) {
			r, err := dialReplica(p.config, target, address)
			if err != nil {
				return err
			}
			p.replicas = append(p.replicas, r)
		}
	}
	return nil
}

// retire needs the lock.
func (p *pool) retire(gone func(*replica) bool) {
	p.replicas = slices.DeleteFunc(p.replicas, func(r *replica) bool {
		if !gone(r) {
			return false
		}
		p.workers.Add(1)
		go func() {
			defer p.workers.Done()
			r.close()
		}()
		return true
	})
}

func (p *pool) close() {
	p.mutex.Lock()
	p.closed = true
	p.retire(func(*replica) bool { return true })
	p.mutex.Unlock()
	p.stop()
	p.workers.Wait()
}

func lastIndex(replicas []*replica, wanted *replica) int {
	for i, r := range slices.Backward(replicas) {
		if r == wanted {
			return i
		}
	}
	return -1
}
