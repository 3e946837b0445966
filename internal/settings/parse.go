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
		var document any
		err := documents.Decode(&document)
		keys, isMap := document.(map[string]any)
		switch {
		case errors.Is(err, io.EOF):
			return settings, nil
		case err != nil && bytes.Contains(text, []byte("\n\t")):
			return nil, fmt.Errorf("%w: indent with spaces, since YAML forbids tabs", err)
		case err != nil:
			return nil, err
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
