// The driver lets tests/clients use this client: one JSON command a line in, one JSON answer a line out.
// tests/clients/drivers.py describes the commands.
package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"io"
	"log"
	"os"
	"sync"
	"time"

	"freshrank.invalid/freshrank"
)

type object = map[string]any

type command struct {
	Op, Model                string
	Inputs, User, Candidates map[string]tensor
	Outputs                  []string
	Parameters               map[string]string
	Version                  *int64
	MinVersion               *int64 `json:"min_version"`
	Priority, Column         *int
	By                       *string
	TopK                     int     `json:"top_k"`
	TimeoutS                 float64 `json:"timeout_s"`
	Calls                    []command
	Set, Where               string
	Exclude                  map[string]tensor
	Weights                  map[string]float64

	Targets              []string
	Connections          int
	MaxAttempts          int `json:"max_attempts"`
	Monotonic            bool
	Token, CA, Cert, Key string
	HostsFile            string `json:"hosts_file"`
}

var kinds = map[string]error{
	"invalid": freshrank.ErrInvalidRequest, "not_found": freshrank.ErrNotFound, "too_large": freshrank.ErrTooLarge,
	"unauthenticated": freshrank.ErrUnauthenticated, "unavailable": freshrank.ErrUnavailable,
	"deadline": context.DeadlineExceeded, "server": freshrank.ErrServer,
}

var client *freshrank.Client

func main() {
	commands, answers := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	for {
		var next command
		if err := commands.Decode(&next); err == io.EOF {
			return
		} else if err != nil {
			log.Fatal(err)
		}
		if err := answers.Encode(answer(next)); err != nil {
			log.Fatal(err)
		}
	}
}

func answer(c command) object {
	result, err := run(c)
	if err == nil {
		return result
	}
	for name, kind := range kinds {
		if errors.Is(err, kind) {
			return object{"error": name, "text": err.Error()}
		}
	}
	return object{"error": "other", "text": err.Error()}
}

func run(c command) (object, error) {
	ctx := context.Background()
	if c.TimeoutS > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, time.Duration(c.TimeoutS*float64(time.Second)))
		defer cancel()
	}
	switch c.Op {
	case "connect":
		return object{}, connect(c)
	case "together":
		return together(c.Calls), nil
	case "predict":
		result, err := client.Predict(ctx, c.Model, read(c.Inputs), options(c)...)
		if err != nil {
			return nil, err
		}
		return object{
			"version": result.Version, "served_by": result.ServedBy, "request_id": result.RequestID,
			"outputs": write(result.Outputs), "feature_versions": result.FeatureVersions,
		}, nil
	case "rank":
		result, err := client.Rank(ctx, c.Model, read(c.User), read(c.Candidates), c.TopK, options(c)...)
		if err != nil {
			return nil, err
		}
		return object{
			"version": result.Version, "served_by": result.ServedBy, "request_id": result.RequestID,
			"outputs": write(result.Outputs), "positions": result.Positions, "feature_versions": result.FeatureVersions,
		}, nil
	case "recommend":
		catalogue := freshrank.Catalogue{Key: c.Set}
		if keys, given := read(c.Exclude)["keys"]; given {
			catalogue.Exclude = &keys
		}
		if err := json.Unmarshal([]byte(c.Where), &catalogue.Where); err != nil {
			return nil, err
		}
		all := append(options(c), freshrank.RankByWeights(c.Weights))
		result, err := client.Recommend(ctx, c.Model, read(c.User), catalogue, c.TopK, all...)
		if err != nil {
			return nil, err
		}
		return object{
			"outputs": write(result.Outputs), "found": write(freshrank.Tensors{"keys": result.Keys}),
			"feature_versions": result.FeatureVersions,
		}, nil
	case "metadata":
		m, err := client.Metadata(ctx, c.Model)
		if err != nil {
			return nil, err
		}
		return object{
			"name": m.Name, "versions": m.Versions, "inputs": list(m.Inputs), "outputs": list(m.Outputs),
			"optional_inputs": m.OptionalInputs,
		}, nil
	case "ready":
		if c.Model == "" {
			ready, err := client.ServerReady(ctx)
			return object{"ready": ready}, err
		}
		ready, err := client.ModelReady(ctx, c.Model)
		return object{"ready": ready}, err
	case "wait":
		version, err := client.WaitForVersion(ctx, c.Model, *c.Version)
		return object{"version": version}, err
	}
	return nil, errors.New("unknown op " + c.Op)
}

func connect(c command) (err error) {
	if client != nil {
		client.Close()
	}
	config := freshrank.Config{
		Targets: c.Targets, Connections: c.Connections, MaxAttempts: c.MaxAttempts, Monotonic: c.Monotonic, Token: c.Token,
	}
	if c.CA != "" {
		config.TLS = &tls.Config{RootCAs: x509.NewCertPool()}
		config.TLS.RootCAs.AppendCertsFromPEM(must(os.ReadFile(c.CA)))
	}
	if c.Cert != "" {
		config.TLS.Certificates = []tls.Certificate{must(tls.LoadX509KeyPair(c.Cert, c.Key))}
	}
	if c.HostsFile != "" {
		config.LookupHost = func(_ context.Context, host string) ([]string, error) {
			var hosts map[string][]string
			err := json.Unmarshal(must(os.ReadFile(c.HostsFile)), &hosts)
			return hosts[host], err
		}
	}
	client, err = freshrank.NewClient(config)
	return err
}

func together(calls []command) object {
	answers := make([]object, len(calls))
	var running sync.WaitGroup
	for i, call := range calls {
		running.Add(1)
		go func() {
			defer running.Done()
			answers[i] = answer(call)
		}()
	}
	running.Wait()
	return object{"answers": answers}
}

func options(c command) []freshrank.CallOption {
	chosen := []freshrank.CallOption{
		freshrank.WithOutputs(c.Outputs...),
		given(c.Version, freshrank.WithVersion),
		given(c.MinVersion, freshrank.WithMinVersion),
		given(c.Priority, freshrank.WithPriority),
		given(c.By, freshrank.RankBy),
		given(c.Column, freshrank.RankByColumn),
	}
	for name, value := range c.Parameters {
		chosen = append(chosen, freshrank.WithParameter(name, value))
	}
	return chosen
}

func given[T any](value *T, option func(T) freshrank.CallOption) freshrank.CallOption {
	if value == nil {
		return freshrank.CallOption{}
	}
	return option(*value)
}

func list(tensors []freshrank.TensorMetadata) (listed []object) {
	for _, t := range tensors {
		listed = append(listed, object{"name": t.Name, "datatype": t.Datatype, "shape": t.Shape})
	}
	return listed
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
