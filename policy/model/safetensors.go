package model

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
)

// A safetensors file is the length of a JSON header, the header, and the bytes of the tensors.
const (
	prefixSize    = 8
	maxHeaderSize = 1 << 20
	metadataKey   = "__metadata__"
)

var errNotSafetensors = errors.New("this is not a whole safetensors file: use a model written by `tailor train`")

type tensor struct {
	Type    string `json:"dtype"`
	Shape   []int  `json:"shape"`
	Offsets [2]int `json:"data_offsets"`
	data    []byte
}

type container struct {
	metadata map[string]string
	tensors  map[string]tensor
}

// names lists the tensors as they are stored: F32 before I8, which keeps every float aligned.
func (c container) names() []string {
	return slices.SortedFunc(maps.Keys(c.tensors), func(a, b string) int {
		return cmp.Or(cmp.Compare(c.tensors[a].Type, c.tensors[b].Type), cmp.Compare(a, b))
	})
}

func (c container) encode() ([]byte, error) {
	entries := map[string]any{metadataKey: c.metadata}
	var data []byte
	for _, name := range c.names() {
		t := c.tensors[name]
		t.Offsets = [2]int{len(data), len(data) + len(t.data)}
		entries[name], data = t, append(data, t.data...)
	}
	header, err := json.Marshal(entries)
	if err != nil {
		return nil, err
	}
	header = append(header, bytes.Repeat([]byte{' '}, -len(header)&7)...)
	if len(header) > maxHeaderSize || prefixSize+len(header)+len(data) > maxFileSize {
		return nil, errTooLarge
	}
	return slices.Concat(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header, data), nil
}

func decode(file []byte) (container, error) {
	c := container{tensors: map[string]tensor{}}
	if len(file) < prefixSize || binary.LittleEndian.Uint64(file) > uint64(min(maxHeaderSize, len(file)-prefixSize)) {
		return c, errNotSafetensors
	}
	dataStart := prefixSize + binary.LittleEndian.Uint64(file)
	data := file[dataStart:]
	var entries map[string]json.RawMessage
	if json.Unmarshal(file[prefixSize:dataStart], &entries) != nil {
		return c, errNotSafetensors
	}
	used := 0
	for name, entry := range entries {
		if name == metadataKey {
			if json.Unmarshal(entry, &c.metadata) != nil {
				return c, errNotSafetensors
			}
			continue
		}
		var t tensor
		if json.Unmarshal(entry, &t) != nil || !slices.IsSorted([]int{0, t.Offsets[0], t.Offsets[1], len(data)}) {
			return c, errNotSafetensors
		}
		t.data = data[t.Offsets[0]:t.Offsets[1]]
		c.tensors[name] = t
		used += len(t.data)
	}
	if used != len(data) {
		return c, errNotSafetensors
	}
	return c, nil
}

// newTensor encodes a slice of float32 or int8.
func newTensor[T float32 | int8](dtype string, values []T, shape ...int) tensor {
	data, _ := binary.Append(nil, binary.LittleEndian, values) // cannot fail for these types
	return tensor{Type: dtype, Shape: shape, data: data}
}

// floats fills dst from a tensor of exactly that size.
func (c container) floats(dst []float32, name string) error {
	data := c.tensors[name].data
	if n, err := binary.Decode(data, binary.LittleEndian, dst); err != nil || n != len(data) {
		return damaged(name)
	}
	return nil
}

func damaged(part string) error {
	return fmt.Errorf("%q is missing or damaged: restore the file or train the model again", part)
}
