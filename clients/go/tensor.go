package freshrank

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"
	"slices"
)

// Float16 holds the bits of an IEEE 754 half-precision number, for which Go has no type.
type Float16 uint16

// Element is what a tensor can hold. Both string and []byte are the datatype BYTES.
type Element interface {
	bool | int8 | int16 | int32 | int64 | uint8 | uint16 | uint32 | uint64 |
		Float16 | float32 | float64 | string | []byte
}

// Tensor is an immutable array of any number of dimensions. [NewTensor] makes one, and [Values] reads one.
type Tensor struct {
	datatype string
	shape    []int64
	count    int
	data     []byte // as on the wire
}

// Tensors holds tensors by name.
type Tensors map[string]Tensor

const lengthBytes = 4 // before each BYTES element

var elementBytes = map[string]int{
	"BOOL": 1, "INT8": 1, "INT16": 2, "INT32": 4, "INT64": 8, "UINT8": 1, "UINT16": 2, "UINT32": 4, "UINT64": 8,
	"FP16": 2, "FP32": 4, "FP64": 8,
}

// NewTensor copies values, which are in row-major order. With no shape the tensor has one dimension.
// A shape that does not fit the values fails the call that sends the tensor, which can name the input.
func NewTensor[T Element](values []T, shape ...int64) Tensor {
	tensor := Tensor{datatype: datatypeOf[T](), shape: slices.Clone(shape), count: len(values)}
	if len(shape) == 0 {
		tensor.shape = []int64{int64(len(values))}
	}
	switch typed := any(values).(type) {
	case []string:
		tensor.data = joinStrings(typed)
	case [][]byte:
		tensor.data = joinStrings(typed)
	default:
		// Append refuses only types with no fixed size, and those are the cases above.
		tensor.data, _ = binary.Append(nil, binary.LittleEndian, values)
	}
	return tensor
}

// Values returns a copy of the tensor's elements in row-major order. T must be the tensor's own type.
func Values[T Element](tensor Tensor) ([]T, error) {
	if tensor.datatype == "" {
		return nil, fmt.Errorf("freshrank: the tensor is unset; check the output's name")
	}
	if wanted := datatypeOf[T](); wanted != tensor.datatype {
		return nil, fmt.Errorf("freshrank: the tensor holds %s, not %s", tensor.datatype, wanted)
	}
	values := make([]T, tensor.count)
	rest := tensor.data
	var item []byte
	switch typed := any(values).(type) {
	case []string:
		for i := range typed {
			item, rest, _ = cutString(rest)
			typed[i] = string(item)
		}
	case [][]byte:
		for i := range typed {
			item, rest, _ = cutString(rest)
			typed[i] = bytes.Clone(item)
		}
	default:
		if _, err := binary.Decode(rest, binary.LittleEndian, values); err != nil {
			return nil, err
		}
	}
	return values, nil
}

// Datatype is the protocol's name for the elements, such as "FP32".
func (t Tensor) Datatype() string { return t.datatype }

// Shape is the size of each dimension. The first counts rows.
func (t Tensor) Shape() []int64 { return slices.Clone(t.shape) }

func (t Tensor) checkShape() error {
	if t.datatype == "" {
		return fmt.Errorf("the tensor is unset; make it with NewTensor")
	}
	if count, ok := countOf(t.shape); !ok || count != t.count {
		return fmt.Errorf("shape %v does not fit its %d values", t.shape, t.count)
	}
	return nil
}

// tensorFromWire checks that data is exactly what the datatype and shape say, so that Values need not.
func tensorFromWire(datatype string, shape []int64, data []byte) (Tensor, error) {
	count, fits := countOf(shape)
	if size, fixed := elementBytes[datatype]; fixed {
		fits = fits && int64(len(data)) == int64(count)*int64(size)
	} else if datatype == "BYTES" {
		rest := data
		for i := 0; fits && i < count; i++ {
			_, rest, fits = cutString(rest)
		}
		fits = fits && len(rest) == 0
	} else {
		return Tensor{}, fmt.Errorf("datatype %q is unknown", datatype)
	}
	if !fits {
		return Tensor{}, fmt.Errorf("%d bytes do not fit shape %v of %s", len(data), shape, datatype)
	}
	return Tensor{datatype, shape, count, data}, nil
}

// countOf refuses a negative size, and more elements than one message can hold.
func countOf(shape []int64) (int, bool) {
	count := int64(1)
	for _, size := range shape {
		if size < 0 || size > math.MaxInt32 || count*size > math.MaxInt32 {
			return 0, false
		}
		count *= size
	}
	return int(count), true
}

func joinStrings[T string | []byte](items []T) (data []byte) {
	for _, item := range items {
		data = append(binary.LittleEndian.AppendUint32(data, uint32(len(item))), item...)
	}
	return data
}

func cutString(data []byte) (item, rest []byte, ok bool) {
	if len(data) < lengthBytes {
		return nil, nil, false
	}
	length, rest := binary.LittleEndian.Uint32(data), data[lengthBytes:]
	if uint64(length) > uint64(len(rest)) {
		return nil, nil, false
	}
	return rest[:length], rest[length:], true
}

func datatypeOf[T Element]() string {
	switch any(*new(T)).(type) {
	case bool:
		return "BOOL"
	case int8:
		return "INT8"
	case int16:
		return "INT16"
	case int32:
		return "INT32"
	case int64:
		return "INT64"
	case uint8:
		return "UINT8"
	case uint16:
		return "UINT16"
	case uint32:
		return "UINT32"
	case uint64:
		return "UINT64"
	case Float16:
		return "FP16"
	case float32:
		return "FP32"
	case float64:
		return "FP64"
	default:
		return "BYTES"
	}
}
