// What is particular to Go. tests/clients holds what all clients share.

package freshrank

import (
	"context"
	"errors"
	"net"
	"reflect"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"
)

func TestTritonsGeneratedCodeCanRegisterItsNames(t *testing.T) {
	file, err := protodesc.NewFile(&descriptorpb.FileDescriptorProto{
		Name:        proto.String("inference.proto"),
		Package:     proto.String("inference"),
		MessageType: []*descriptorpb.DescriptorProto{{Name: proto.String("ModelInferRequest")}},
	}, nil)
	if err = errors.Join(err, protoregistry.GlobalFiles.RegisterFile(file)); err != nil {
		t.Fatal(err)
	}
}

func TestBytesThatAreNotTextSurvive(t *testing.T) {
	values := [][]byte{{}, {0, 0xff, 0xfe}}
	sent := NewTensor(values)
	received, err := tensorFromWire(sent.datatype, sent.shape, sent.data)
	if got, _ := Values[[]byte](received); err != nil || !reflect.DeepEqual(got, values) {
		t.Fatal(got, err)
	}
	if _, err := Values[float32](received); err == nil {
		t.Fatal("strings were read as floats")
	}
}

func TestStringsThatRunPastTheirDataAreRefused(t *testing.T) {
	for _, data := range [][]byte{{}, {1, 0}, {2, 0, 0, 0, 7}, {255, 255, 255, 255}, {0, 0, 0, 0, 7}} {
		if _, err := tensorFromWire("BYTES", []int64{1}, data); err == nil {
			t.Errorf("%v was accepted", data)
		}
	}
}

func TestAShapeThatDoesNotFitNamesTheInput(t *testing.T) {
	for _, tensor := range []Tensor{
		{}, NewTensor([]int64{1, 2, 3}, 2, 2), NewTensor([]int64{1}, -1, -1), NewTensor([]int64{}, 1<<32, 1<<32),
	} {
		_, err := encodeRequest("ranker", Tensors{"item_id": tensor}, nil)
		if !errors.Is(err, ErrInvalidRequest) || !strings.Contains(err.Error(), "item_id") {
			t.Errorf("shape %v: %v", tensor.shape, err)
		}
	}
}

func TestNamesThatAreNotTextAreTheCallersFault(t *testing.T) {
	_, asModel := (&Client{}).ModelReady(context.Background(), "\xff")
	_, asInput := encodeRequest("ranker", Tensors{"\xff": NewTensor([]int64{1})}, nil)
	if !errors.Is(asModel, ErrInvalidRequest) || !errors.Is(asInput, ErrInvalidRequest) {
		t.Error(asModel, asInput)
	}
}

func TestTargetsAreTakenAsPeoplePasteThem(t *testing.T) {
	for _, text := range []string{"ranker:8001", " ranker:8001\r\n", "GRPC://ranker:8001/", "dns:///ranker:8001"} {
		if plain, err := plainTarget(text, false); plain != "ranker:8001" {
			t.Errorf("%q gave %q, %v", text, plain, err)
		}
	}
	for _, text := range []string{"", "ranker", ":8001", "ranker:0", "ranker:70000", "a:1,b:2", "https://ranker:8001"} {
		if _, err := plainTarget(text, false); err == nil {
			t.Errorf("%q was accepted", text)
		}
	}
}

func TestBadSettingsNameTheirField(t *testing.T) {
	one := []string{"ranker:8001"}
	for field, config := range map[string]Config{
		"Targets":     {},
		"Connections": {Targets: one, Connections: 65},
		"MaxAttempts": {Targets: one, MaxAttempts: -1},
		"Timeout":     {Targets: one, Timeout: -1},
		"Token":       {Targets: one, Token: "two\nlines"},
	} {
		if _, err := config.normalized(); err == nil || !strings.Contains(err.Error(), field) {
			t.Errorf("%s: %v", field, err)
		}
	}
}

func TestPausesVaryAndStayBounded(t *testing.T) {
	seen := map[time.Duration]bool{}
	for range 100 {
		wait := pauseAfter(maxAttempts)
		seen[wait] = true
		if wait < longestPause/2 || wait >= longestPause || pauseAfter(1) >= firstPause {
			t.Fatal(wait)
		}
	}
	if len(seen) < 2 {
		t.Fatal("every pause was the same")
	}
}

func TestCancellingTheContextEndsTheCallAndAClosedClientRefuses(t *testing.T) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	server := grpc.NewServer(grpc.UnknownServiceHandler(func(_ any, call grpc.ServerStream) error {
		cancel()
		<-call.Context().Done()
		return nil
	}))
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	go server.Serve(listener)
	defer server.Stop()
	client, err := NewClient(Config{Targets: []string{listener.Addr().String()}})
	if err != nil {
		t.Fatal(err)
	}
	if _, err := client.Predict(ctx, "ranker", nil); !errors.Is(err, context.Canceled) {
		t.Error(err)
	}
	client.Close()
	if _, err := client.Predict(context.Background(), "ranker", nil); !errors.Is(err, ErrClosed) {
		t.Error(err)
	}
}
