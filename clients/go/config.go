package freshrank

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"strconv"
	"strings"
	"time"
)

const (
	maxConnections = 64
	maxAttempts    = 100
)

// Config says where the servers are and how to call them. Only Targets is required.
type Config struct {
	// Targets are the replicas' gRPC ports, each as "host:port". Every address of a DNS name is a replica.
	Targets []string
	// Connections is the number of TCP connections to each replica, up to 64. One connection reaches one gateway.
	// The default is 2.
	Connections int
	// Timeout bounds a call, with its retries, whose context has no deadline. The default is 30 seconds.
	Timeout time.Duration
	// MaxAttempts bounds how often a call is sent while it meets UNAVAILABLE, up to 100. The default is 10.
	MaxAttempts int
	// Monotonic makes each prediction ask for at least the highest version of its model that this client has seen.
	Monotonic bool
	// TLS turns on encryption. Set its Certificates for mutual TLS.
	TLS *tls.Config
	// Token is sent with every call as a bearer token.
	Token string
	// LookupHost finds the addresses of a name. The default asks the system's resolver.
	LookupHost func(ctx context.Context, host string) ([]string, error)
}

// normalized returns a checked copy with the defaults filled in.
func (c Config) normalized() (Config, error) {
	c.Connections = cmp.Or(c.Connections, 2)
	c.Timeout = cmp.Or(c.Timeout, 30*time.Second)
	c.MaxAttempts = cmp.Or(c.MaxAttempts, 10)
	c.Token = strings.TrimSpace(strings.TrimPrefix(c.Token, "\ufeff")) // tokens come from files
	if c.LookupHost == nil {
		c.LookupHost = net.DefaultResolver.LookupHost
	}
	switch {
	case len(c.Targets) == 0:
		return c, fmt.Errorf(`Targets is empty; give one such as "localhost:8001"`)
	case c.Connections < 1 || c.Connections > maxConnections:
		return c, fmt.Errorf("Connections is %d; it must be 1 to %d", c.Connections, maxConnections)
	case c.MaxAttempts < 1 || c.MaxAttempts > maxAttempts:
		return c, fmt.Errorf("MaxAttempts is %d; it must be 1 to %d", c.MaxAttempts, maxAttempts)
	case c.Timeout < 0:
		return c, fmt.Errorf("Timeout is %v; it must be positive", c.Timeout)
	case strings.ContainsFunc(c.Token, func(r rune) bool { return r < ' ' || r > '~' }):
		return c, fmt.Errorf("Token must be one line of printable ASCII")
	}
	given := c.Targets
	c.Targets = make([]string, len(given))
	for i, target := range given {
		plain, err := plainTarget(target, c.TLS != nil)
		if err != nil {
			return c, err
		}
		c.Targets[i] = plain
	}
	return c, nil
}

// plainTarget takes a target as people paste it, and returns "host:port".
func plainTarget(target string, encrypted bool) (string, error) {
	plain := strings.TrimSpace(target)
	if scheme, rest, found := strings.Cut(plain, "://"); found {
		switch strings.ToLower(scheme) {
		case "grpcs", "https":
			if !encrypted {
				return "", fmt.Errorf("target %q asks for encryption; set TLS", target)
			}
			plain = strings.Trim(rest, "/")
		case "grpc", "http", "dns":
			plain = strings.Trim(rest, "/")
		}
	}
	host, port, err := net.SplitHostPort(plain)
	number, badPort := strconv.ParseUint(port, 10, 16)
	if err != nil || badPort != nil || number == 0 || host == "" || strings.ContainsAny(host, "/, ") {
		return "", fmt.Errorf(`target %q is not a host and a port, such as "localhost:8001"`, target)
	}
	return plain, nil
}
