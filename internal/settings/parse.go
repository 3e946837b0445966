// Package settings decodes the YAML that people type: lenient about how a value is spelled (4 ms, 99%),
// strict about what it means. Nothing in a file is ever passed over, and a refusal names the key.
package settings

import (
	"bytes"
	"errors"
	"fmt"
	"io"

	"go.yaml.in/yaml/v3"
)

// Parse reads one YAML document of keys. An empty file has none.
func Parse(text []byte) (settings map[string]any, _ error) {
	for documents := yaml.NewDecoder(bytes.NewReader(text)); ; {
		document, err := next(documents)
		keys, isMap := document.(map[string]any)
		switch {
		case errors.Is(err, io.EOF):
			return settings, nil
		case err != nil:
			return nil, explain(err, text)
		case document == nil:
		case !isMap:
			return nil, errors.New("it must consist of keys, each written as name: value")
		case settings != nil:
			return nil, errors.New("it holds several YAML documents: remove the --- between them")
		default:
			settings = keys
		}
	}
}

// maxKeys bounds one section, because the decoder compares each of its keys with every other.
const maxKeys = 1000

func next(documents *yaml.Decoder) (document any, err error) {
	var tree yaml.Node
	if err := documents.Decode(&tree); err != nil {
		return nil, err
	}
	for nodes := []*yaml.Node{&tree}; len(nodes) > 0; nodes = append(nodes[1:], nodes[0].Content...) {
		if node := nodes[0]; node.Kind == yaml.MappingNode && len(node.Content) > 2*maxKeys {
			return nil, fmt.Errorf("line %d: a section has more than %d keys: check that it is the right file", node.Line, maxKeys)
		}
	}
	err = tree.Decode(&document)
	return document, err
}

// explain adds the likely cause of a syntax error, where that is hard to see or comes from pasting.
func explain(err error, text []byte) error {
	for _, cause := range []struct{ sign, remedy string }{
		{"\n\t", "indent with spaces, since YAML forbids tabs"},
		{"\u00a0", "replace its no-break spaces (U+00A0) with plain ones"},
		{"```", "remove the ``` lines around it"},
	} {
		if bytes.Contains(text, []byte(cause.sign)) {
			return fmt.Errorf("%w: %s", err, cause.remedy)
		}
	}
	return err
}
