// Package freshrank is the Go client of Freshrank, a model server for recommendation rankers.
package freshrank

import (
	"fmt"
	"slices"
	"sync"

	"freshrank.invalid/freshrank/internal/wire"
)

// Client calls one or more replicas over gRPC. Make one and share it: it is safe for concurrent use.
type Client struct {
	config Config
	pool   *pool
	budget retryBudget

	mutex   sync.Mutex
	highest map[string]int64    // by model; only those that a server has answered for
	arms    map[string][]string // by route, the models that have answered for it
}

// NewClient checks config and starts to connect. The servers need not be up yet.
func NewClient(config Config) (*Client, error) {
	config, err := config.normalized()
	if err != nil {
		return nil, fmt.Errorf("freshrank: %w", err)
	}
	pool, err := newPool(config)
	if err != nil {
		return nil, fmt.Errorf("freshrank: %w", err)
	}
	return &Client{config: config, pool: pool, highest: map[string]int64{}, arms: map[string][]string{}}, nil
}

// Close waits for the calls in flight, and closes the connections. Later calls fail with [ErrClosed].
func (c *Client) Close() error {
	c.pool.close()
	return nil
}

// setFloors has a monotonic client ask for the versions that it has seen. Each model of a route numbers its own.
func (c *Client) setFloors(request *wire.ModelInferRequest) {
	if !c.config.Monotonic || request.ModelVersion != "" {
		return
	}
	c.mutex.Lock()
	defer c.mutex.Unlock()
	raise := func(parameter string, floor int64) {
		if floor > request.Parameters[parameter].GetInt64Param() && request.Parameters[parameter].GetStringParam() == "" {
			withInteger(parameter, floor).apply(request)
		}
	}
	arms := c.arms[request.ModelName]
	for _, arm := range arms {
		raise("min_version."+arm, c.highest[arm])
	}
	if len(arms) == 0 {
		raise("min_version", c.highest[request.ModelName])
	}
}

// saw notes a version of the model name, or of servedBy if name is a route.
func (c *Client) saw(name, servedBy string, version int64) {
	if !c.config.Monotonic {
		return
	}
	c.mutex.Lock()
	defer c.mutex.Unlock()
	model := name
	if servedBy != "" {
		model = servedBy
		if !slices.Contains(c.arms[name], model) {
			c.arms[name] = append(c.arms[name], model)
		}
	}
	c.highest[model] = max(c.highest[model], version)
}
