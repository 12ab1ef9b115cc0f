// Package freshrank is the Go client of Freshrank, a model server for recommendation rankers.
package freshrank

import (
	"fmt"
	"sync"
)

// Client calls one or more replicas over gRPC. Make one and share it: it is safe for concurrent use.
type Client struct {
	config Config
	pool   *pool
	budget retryBudget

	mutex   sync.Mutex
	highest map[string]int64 // by model; only those that a server has answered for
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
	return &Client{config: config, pool: pool, highest: map[string]int64{}}, nil
}

// Close waits for the calls in flight, and closes the connections. Later calls fail with [ErrClosed].
func (c *Client) Close() error {
	c.pool.close()
	return nil
}

// floor is the oldest version that a monotonic client still accepts, or 0.
func (c *Client) floor(model string) int64 {
	if !c.config.Monotonic {
		return 0
	}
	c.mutex.Lock()
	defer c.mutex.Unlock()
	return c.highest[model]
}

func (c *Client) saw(model string, version int64) {
	if c.config.Monotonic {
		c.mutex.Lock()
		defer c.mutex.Unlock()
		c.highest[model] = max(c.highest[model], version)
	}
}
